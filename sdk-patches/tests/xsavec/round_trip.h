/* Saves and restores vector state in the compacted format, as Intel's SDK does on both sides. */
#include <stdint.h>

#define HEADER (512 / 8)
#define XMM0 (160 / 8)
#define YMM0_HIGH (576 / 8)

/* 0 if all is as the manual says, or else the number of the first step that went wrong. */
static inline long round_trip(uint64_t low, uint64_t high)
{
	static _Alignas(64) uint64_t area[128];
	uint64_t before[4] = { low, 0, high, 0 }, after[4];

	__asm__ volatile("vmovdqu %1, %%ymm0; xsavec64 (%%rdi); vzeroall; xrstor64 (%%rdi); vmovdqu %%ymm0, %0"
			 : "=m"(after)
			 : "m"(before), "D"(area), "a"(7), "d"(0)
			 : "memory", "xmm0");
	if (area[HEADER + 1] != (1ul << 63 | 7) || (area[HEADER] & 6) != 6)
		return 1;
	if (area[XMM0] != low || area[YMM0_HIGH] != high)
		return 2;
	return after[0] == low && after[2] == high ? 0 : 3;
}
