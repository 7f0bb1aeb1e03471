/* A hash table that fills its enclave's heap. Threads may share it, but not a key. */
#include "store.h"
#include "enclave.h"

struct slot {
	uint64_t key;
	uint64_t value, filler[6];
};

static uint64_t mix(uint64_t number)
{
	number *= 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}

static long clear(struct slot *slots, size_t count)
{
	for (size_t i = 0; i < count; i++)
		slots[i] = (struct slot){ .filler = { mix(i + 1) } };
	return 0;
}

static long visit(struct slot *slots, size_t count, const void *host, bool set)
{
	struct pair pair;

	if (!copy_in(&pair, host, sizeof(pair)) || !pair.key)
		return -1;
	for (size_t tried = 0; tried < count; tried++) {
		size_t i = (mix(pair.key) + tried) % count;
		uint64_t key = slots[i].key, old;

		if (slots[i].filler[0] != mix(i + 1))
			return -1;
		if (!key && !set)
			return 0;
		if (!key && __atomic_compare_exchange_n(&slots[i].key, &key, pair.key, false,
							__ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
			key = pair.key;
		if (key != pair.key)
			continue;
		old = slots[i].value;
		if (set)
			slots[i].value = pair.value;
		return old;
	}
	return -1;
}

static long watch(void)
{
	static volatile uint64_t in_memory;
	double in_vector = 0;

	for (uint64_t count = 0; count == in_memory && in_vector == (double)count; count++) {
		in_memory = count + 1;
		in_vector += 1;
	}
	return -1;
}

static long key_hash(void)
{
	_Alignas(512) struct sgx_key_request request = { .keyname = 4, .keypolicy = 2 };
	_Alignas(16) uint64_t key[2];

	/* Only for comparing two machines in a test: a real enclave would tell nothing of its key. */
	return enclu(EGETKEY, &request, key, NULL) ? -1 : (long)(mix(mix(key[0]) + key[1]) >> 32);
}

long enclave_main(unsigned long function, void *argument)
{
	struct slot *slots = (struct slot *)enclave_heap();
	size_t count = enclave_heap_size() / sizeof(*slots);

	switch (function) {
	case STORE_CLEAR:
		return clear(slots, count);
	case STORE_SET:
	case STORE_GET:
		return visit(slots, count, argument, function == STORE_SET);
	case STORE_WATCH:
		return watch();
	case STORE_KEY_HASH:
		return key_hash();
	default:
		return -1;
	}
}
