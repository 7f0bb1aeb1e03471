/* An enclave whose heap is one large data structure. One thread at a time may call it. */
#include "enclave.h"
#include "kind.h"

#define PAGE_WORDS 512

static const struct kind *const kinds[] = { &key_value, &btree, &hash_join, &graph_search, &zeros };
static const struct kind *kind;
static long steps, writes;

static long fill(const void *host)
{
	uint64_t *heap = (uint64_t *)enclave_heap();
	size_t bytes = enclave_heap_size();
	char name[WORKLOAD_NAME_BYTES];

	if (!copy_in(name, host, sizeof(name)) || bytes < 64 << 10)
		return -1;
	for (size_t i = 0; i < sizeof(kinds) / sizeof(*kinds); i++) {
		if (memcmp(name, kinds[i]->name, sizeof(name)))
			continue;
		kind = kinds[i];
		/* What the structure leaves unused must not move as zero pages. */
		for (size_t word = 0; kind != &zeros && word < bytes / 8; word++)
			heap[word] = (word + 1) * 0x9e3779b97f4a7c15;
		steps = writes = 0;
		kind->fill(heap, bytes);
		return 0;
	}
	return -1;
}

static long step(long number)
{
	long made;

	if (number == steps)
		return number;
	if (number != steps + 1 || (made = kind->step(number)) < 0)
		return -1;
	writes += made;
	return ++steps;
}

static bool has_zero_page(void)
{
	const uint64_t *heap = (uint64_t *)enclave_heap();

	for (size_t page = 0; page < enclave_heap_size() / 8; page += PAGE_WORDS) {
		size_t word = 0;

		while (!heap[page + word])
			if (++word == PAGE_WORDS)
				return true;
	}
	return false;
}

long enclave_main(unsigned long function, void *argument)
{
	if (function == WORKLOAD_FILL)
		return fill(argument);
	if (!kind)
		return -1;
	switch (function) {
	case WORKLOAD_COUNT:
		return steps;
	case WORKLOAD_STEP:
		return step((long)argument);
	case WORKLOAD_VERIFY:
		return kind->verify() == writes && (kind == &zeros || !has_zero_page()) ? 0 : -1;
	default:
		return -1;
	}
}
