/* Runs the workloads outside an enclave, to show that their checks notice what a bad move does. */
#include <stdio.h>

#include "enclave.h"
#include "workload.h"

#define BYTES (1 << 20)
#define PAGE 4096

static _Alignas(PAGE) uint8_t heap[BYTES];
static uint8_t earlier[BYTES];

uint8_t *enclave_heap(void)
{
	return heap;
}

size_t enclave_heap_size(void)
{
	return BYTES;
}

bool copy_in(void *to, const void *host, size_t size)
{
	memcpy(to, host, size);
	return true;
}

static bool steps(long first, long last)
{
	for (long number = first; number <= last; number++)
		if (enclave_main(WORKLOAD_STEP, (void *)number) != number)
			return false;
	return true;
}

static bool is_noticed(uint8_t *page, const uint8_t *wrong)
{
	uint8_t right[PAGE];
	long verdict;

	memcpy(right, page, PAGE);
	memcpy(page, wrong, PAGE);
	verdict = enclave_main(WORKLOAD_VERIFY, NULL);
	memcpy(page, right, PAGE);
	return verdict == -1;
}

static const char *failure_of(char *name)
{
	static const uint8_t zeros[PAGE];
	uint8_t altered[PAGE];
	size_t written = 0;

	if (enclave_main(WORKLOAD_FILL, name) || !steps(1, 500))
		return "it does not run";
	memcpy(earlier, heap, BYTES);
	if (!steps(500, 1000) || enclave_main(WORKLOAD_VERIFY, NULL))
		return "right data is refused";
	if (steps(1002, 1002))
		return "a lost step is not noticed";
	while (!memcmp(heap + written, earlier + written, PAGE))
		written += PAGE;
	if (!is_noticed(heap + written, earlier + written))
		return "a stale page is not noticed";
	for (size_t i = 0; i < PAGE; i++)
		altered[i] = heap[written + i] ^ (i % 128 == 40);
	if (!is_noticed(heap + written, altered))
		return "an altered page is not noticed";
	return is_noticed(heap, zeros) ? NULL : "a zero page is not noticed";
}

int main(void)
{
	char names[][WORKLOAD_NAME_BYTES] = { "key-value", "btree", "hash-join", "graph-search" };
	int passed = 0, failed = 0;

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		const char *failure = failure_of(names[i]);

		if (failure)
			printf("FAILED  %s: %s\n", names[i], failure);
		failed += !!failure;
		passed += !failure;
	}
	printf("%d passed, %d failed\n", passed, failed);
	return failed != 0;
}
