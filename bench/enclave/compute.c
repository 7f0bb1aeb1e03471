/* The two ways into the workloads: an ECALL, and a plain call into a copy of the same image. */
#include <elf.h>

#include "enclave.h"
#include "interface.h"
#include "workloads.h"

#pragma GCC visibility push(hidden)
extern const Elf64_Rela relocations_start[], relocations_end[];
#pragma GCC visibility pop

static __attribute__((noipa)) long work(enum compute_ecall workload, long scale, uint8_t *heap,
					size_t heap_size)
{
	switch (workload) {
	case NBENCH:
		return nbench(scale, heap);
	case MEMORY:
		return memory_bandwidth(scale, heap);
	case TLS:
		return tls_cryptography(scale, heap);
	case HASH_JOIN:
		return hash_join(scale, heap);
	case SQLITE:
		return sqlite_workload(scale, heap);
	case TOUCH_HEAP:
		for (size_t at = 0; at < heap_size; at += SGX_PAGE)
			heap[at] = 0;
		return 1;
	default:
		return 0;
	}
}

static long work_outside(enum compute_ecall workload, long scale, uint8_t *heap, size_t heap_size)
{
	static bool relocated;
	uint8_t *base = enclave_base();

	/* The kit does this only at an ECALL. */
	for (const Elf64_Rela *r = relocations_start; !relocated && r < relocations_end; r++)
		*(uint8_t **)(base + r->r_offset) = base + r->r_addend;
	relocated = true;
	return work(workload, scale, heap, heap_size);
}

long enclave_main(unsigned long function, void *argument)
{
	outside_entry *entry = work_outside;

	if (function == FIND_OUTSIDE_ENTRY)
		return (uintptr_t)entry - (uintptr_t)enclave_base();
	return work(function, (long)argument, enclave_heap(), enclave_heap_size());
}
