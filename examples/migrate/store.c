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

/* "PLANTED!". It is in every slot, but not in the enclave's file, so nothing outside may have it. */
static uint64_t secret(void)
{
	static volatile const uint64_t inverse = ~0x214445544e414c50ull;

	return ~inverse;
}

static long clear(struct slot *slots, size_t count)
{
	for (size_t i = 0; i < count; i++)
		slots[i] = (struct slot){ .filler = { mix(i + 1), secret() } };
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

		if (slots[i].filler[0] != mix(i + 1) || slots[i].filler[1] != secret())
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

static bool has_bases(uint64_t fs, uint64_t gs)
{
	uint64_t bases[2];

	__asm__ volatile("rdfsbase %0; rdgsbase %1" : "=r"(bases[0]), "=r"(bases[1]));
	return bases[0] == fs && bases[1] == gs;
}

static long watch(void)
{
	static volatile uint64_t in_memory;
	const uint64_t fs = 0x1111f5000, gs = 0x222265000;
	double in_vector = 0;

	__asm__ volatile("wrfsbase %0; wrgsbase %1" : : "r"(fs), "r"(gs));
	for (uint64_t count = 0; count == in_memory && in_vector == (double)count && has_bases(fs, gs);
	     count++) {
		in_memory = count + 1;
		in_vector += 1;
	}
	return -1;
}

static long key_hash(bool current)
{
	_Alignas(512) struct sgx_key_request request = { .keyname = 4, .keypolicy = 2 };
	_Alignas(512) struct sgx_target_info nobody = { 0 };
	_Alignas(512) struct sgx_report report = { 0 };
	_Alignas(128) uint8_t data[64] = { 0 };
	_Alignas(16) uint64_t key[2];

	enclu(EREPORT, &nobody, data, &report);
	if (current)
		memcpy(request.cpusvn, report.cpusvn, sizeof(request.cpusvn));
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
	case STORE_OLD_KEY_HASH:
		return key_hash(function == STORE_KEY_HASH);
	default:
		return -1;
	}
}
