/* Writes, copies and reads a block of 2 MiB at scale 1, a word at a time, as lmbench's bw_mem does. */
#include "workloads.h"

#define BLOCK_WORDS ((2 << 20) / sizeof(uint64_t))
#define PASSES 6

uint64_t memory_bandwidth(long scale, void *heap)
{
	volatile uint64_t *block = heap;
	size_t words = BLOCK_WORDS * scale;
	uint64_t sum = 0;

	for (int pass = 0; pass < PASSES; pass++) {
		for (size_t i = 0; i < words; i++)
			block[i] = i;
		for (size_t i = 0; i < words / 2; i++)
			block[words / 2 + i] = block[i];
		for (size_t i = 0; i < words; i++)
			sum += block[i];
	}
	return sum;
}
