/* Three kernels of the kinds that nbench has: a numeric sort, bit fields and an LU decomposition. */
#include "workloads.h"

#define SORTED_NUMBERS 20000
#define BITS (1 << 18)
#define BIT_RUNS 2000
#define ORDER 120

static void sift_down(uint32_t *numbers, size_t parent, size_t count)
{
	uint32_t sinking = numbers[parent];

	for (size_t child; (child = 2 * parent + 1) < count; parent = child) {
		child += child + 1 < count && numbers[child + 1] > numbers[child];
		if (numbers[child] <= sinking)
			break;
		numbers[parent] = numbers[child];
	}
	numbers[parent] = sinking;
}

static uint64_t heap_sort(uint32_t *numbers, size_t count, uint64_t *random)
{
	for (size_t i = 0; i < count; i++)
		numbers[i] = next_random(random);
	for (size_t i = count / 2; i--;)
		sift_down(numbers, i, count);
	for (size_t last = count - 1; last; last--) {
		uint32_t largest = numbers[0];

		numbers[0] = numbers[last];
		numbers[last] = largest;
		sift_down(numbers, 0, last);
	}
	return numbers[count / 2];
}

static uint64_t flip_bit_runs(uint64_t *words, uint64_t *random)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < BITS / 64; i++)
		words[i] = 0;
	for (int run = 0; run < BIT_RUNS; run++) {
		uint32_t first = next_random(random) % (BITS - 512), end = first + next_random(random) % 512;

		for (uint32_t bit = first; bit < end; bit++)
			words[bit / 64] ^= 1ul << bit % 64;
	}
	for (size_t i = 0; i < BITS / 64; i++)
		sum += words[i];
	return sum;
}

/* The diagonal dominates, so no pivoting is needed. */
static uint64_t decompose(double (*matrix)[ORDER], uint64_t *random)
{
	for (int row = 0; row < ORDER; row++)
		for (int column = 0; column < ORDER; column++)
			matrix[row][column] = next_random(random) % 1000 + (row == column) * 1000 * ORDER;
	for (int pivot = 0; pivot < ORDER; pivot++) {
		for (int row = pivot + 1; row < ORDER; row++) {
			double factor = matrix[row][pivot] /= matrix[pivot][pivot];

			for (int column = pivot + 1; column < ORDER; column++)
				matrix[row][column] -= factor * matrix[pivot][column];
		}
	}
	return matrix[ORDER - 1][ORDER - 1] * 1e6;
}

uint64_t nbench(long scale, void *heap)
{
	uint64_t random = 1, sum = heap_sort(heap, SORTED_NUMBERS * scale, &random);

	while (scale--) {
		sum += flip_bit_runs(heap, &random);
		sum += decompose(heap, &random);
	}
	return sum;
}
