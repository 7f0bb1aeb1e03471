/* Restores vector state from the compacted format, as Gramine does before each exit. */
#include "enclave.h"

#define XMM0 (160 / 8)
#define HEADER (512 / 8)
#define YMM0_HIGH (576 / 8)

static bool faulted;

bool enclave_exception(unsigned int vector, struct sgx_frame *frame)
{
	faulted = true;
	frame->rip += 4;
	return vector == VECTOR_GP;
}

/* `saved` is XSTATE_BV. Returns the two halves of YMM0 as digits, or -1 for #GP. */
long enclave_main(unsigned long saved, void *argument)
{
	static _Alignas(64) uint64_t area[128] = { [XMM0] = 1, [YMM0_HIGH] = 2 };
	uint64_t ymm0[4];

	(void)argument;
	area[HEADER] = saved;
	area[HEADER + 1] = 1ul << 63 | 7;
	area[24 / 8] = 0x1f80;
	faulted = false;
	__asm__ volatile("vpcmpeqb %%ymm0, %%ymm0, %%ymm0; xrstor64 (%%rdi); vmovdqu %%ymm0, %0"
			 : "=m"(ymm0)
			 : "D"(area), "a"(-1), "d"(-1)
			 : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7");
	return faulted ? -1 : (long)(10 * ymm0[0] + ymm0[2]);
}
