/* The enclave's side of ECALLs, OCALLs and exceptions. */
#include <elf.h>
#include <stdatomic.h>

#include "convention.h"
#include "enclave.h"

struct way_out {
	uint64_t rsp, rbp, rip;
};

/* What entry.S found in the registers. Only `frame` comes from the processor. */
struct entry {
	struct way_out way_out;
	uint64_t kind, first, second;
	void *buffer;
	uint64_t frame;
};

/* The page that GS points at. The signer fills it up to `unused`, and it is measured. */
struct thread {
	uint64_t suspended_rsp;
	uint64_t stack_span, index, tcs, size, heap, heap_size, unused;
	struct way_out way_out;
	void *buffer;
	unsigned int handlers;
};

_Static_assert(offsetof(struct thread, stack_span) == THREAD_STACK_SPAN, "entry.S reads this");

#define thread ((struct thread __seg_gs *)0)

#pragma GCC visibility push(hidden)
extern uint8_t __ehdr_start[];
extern const Elf64_Rela relocations_start[], relocations_end[];
_Noreturn void kit_exit(long kind, long first, long second, const struct way_out *);
long kit_suspend(long kind, long first, long second, const struct way_out *);
_Noreturn void kit_continue(long result);
#pragma GCC visibility pop

uint8_t *enclave_base(void) { return __ehdr_start; }
size_t enclave_size(void) { return thread->size; }
uint8_t *enclave_heap(void) { return enclave_base() + thread->heap; }
size_t enclave_heap_size(void) { return thread->heap_size; }
uint8_t *enclave_unused(void) { return enclave_base() + thread->unused; }
unsigned int enclave_thread(void) { return thread->index; }

struct sgx_frame *enclave_frame(unsigned int index)
{
	return (struct sgx_frame *)(enclave_base() + thread->tcs + (index + 2) * SGX_PAGE) - 1;
}

bool is_outside(const void *address, size_t size)
{
	uintptr_t start = (uintptr_t)address, base = (uintptr_t)enclave_base(), end;

	if (__builtin_add_overflow(start, size, &end))
		return false;
	return end <= base || start >= base + enclave_size();
}

bool copy_in(void *to, const void *host, size_t size)
{
	if (!is_outside(host, size))
		return false;
	/* Nor may the copy run ahead of the check. */
	__asm__ volatile("lfence" : : : "memory");
	memcpy(to, host, size);
	return true;
}

bool copy_out(void *host, const void *from, size_t size)
{
	if (!is_outside(host, size))
		return false;
	memcpy(host, from, size);
	return true;
}

long ocall(unsigned long function, void *data, size_t size)
{
	struct way_out way_out = thread->way_out;

	if (thread->handlers || size > OCALL_BYTES)
		return -1;
	memcpy(thread->buffer, data, size);
	long result = kit_suspend(EXIT_OCALL, function, size, &way_out);
	memcpy(data, thread->buffer, size);
	return result;
}

__attribute__((weak)) bool enclave_exception(unsigned int vector, struct sgx_frame *frame)
{
	(void)vector, (void)frame;
	return false;
}

/* The measurement cannot depend on the base, so the first thread in adds it to each pointer. */
static void relocate(void)
{
	static atomic_flag started;
	static atomic_bool done;

	if (done)
		return;
	if (!atomic_flag_test_and_set(&started)) {
		for (const Elf64_Rela *r = relocations_start; r < relocations_end; r++)
			*(uint8_t **)(enclave_base() + r->r_offset) = enclave_base() + r->r_addend;
		done = true;
	}
	while (!done)
		__builtin_ia32_pause();
}

static bool handle_exception(struct sgx_frame *frame)
{
	/* The host can interrupt anywhere and claim an exception, or claim the same one twice. */
	if (!(frame->exitinfo & EXITINFO_VALID))
		return false;
	thread->handlers++;
	bool handled = enclave_exception(frame->exitinfo & 0xff, frame);
	thread->handlers--;
	frame->exitinfo = 0;
	return handled;
}

_Noreturn void kit_dispatch(const struct entry *entry)
{
	uint64_t expected = entry->frame	  ? ENTER_EXCEPTION :
			    thread->suspended_rsp ? ENTER_OCALL_RETURN : ENTER_CALL;

	if (entry->kind != expected || !is_outside(entry->buffer, OCALL_BYTES))
		kit_exit(EXIT_REFUSED, 0, 0, &entry->way_out);
	if (entry->kind == ENTER_EXCEPTION) {
		bool handled = handle_exception(enclave_frame(entry->frame - 1));

		kit_exit(EXIT_RETURN, handled, 0, &entry->way_out);
	}

	thread->way_out = entry->way_out;
	thread->buffer = entry->buffer;
	if (entry->kind == ENTER_OCALL_RETURN)
		kit_continue(entry->first);

	relocate();
	long result = enclave_main(entry->first, (void *)entry->second);
	/* An OCALL may have come back from elsewhere on the host's stack. */
	struct way_out way_out = thread->way_out;

	kit_exit(EXIT_RETURN, result, 0, &way_out);
}

void *memcpy(void *to, const void *from, size_t size)
{
	void *next = to;

	__asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
	return to;
}

void *memset(void *to, int byte, size_t size)
{
	void *next = to;

	__asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
	return to;
}

int memcmp(const void *a, const void *b, size_t size)
{
	for (const uint8_t *x = a, *y = b; size; size--, x++, y++)
		if (*x != *y)
			return *x - *y;
	return 0;
}
