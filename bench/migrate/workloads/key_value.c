/* A hash table of 1 KiB records, three quarters full. A step gets a key, and every second sets it. */
#include "kind.h"

#define WORDS 126

static struct record {
	uint64_t key, writes, value[WORDS];
} *records;
static size_t slots, keys;

/* The record with this key, or the free one where it would go. */
static struct record *find(uint64_t key)
{
	size_t slot = mix(key) % slots;

	while (records[slot].key && records[slot].key != key)
		slot = (slot + 1) % slots;
	return &records[slot];
}

static void set(struct record *record, uint64_t key, uint64_t writes)
{
	uint64_t seed = mix(mix(key) + writes);

	record->key = key;
	record->writes = writes;
	for (size_t i = 0; i < WORDS; i++)
		record->value[i] = seed * (2 * i + 1);
}

static bool is_right(const struct record *record)
{
	uint64_t seed = mix(mix(record->key) + record->writes), wrong = 0;

	for (size_t i = 0; i < WORDS; i++)
		wrong |= record->value[i] ^ seed * (2 * i + 1);
	return !wrong;
}

static void fill(void *heap, size_t bytes)
{
	records = heap;
	slots = bytes / sizeof(*records);
	keys = slots / 4 * 3;
	for (size_t slot = 0; slot < slots; slot++)
		records[slot].key = 0;
	for (uint64_t key = 1; key <= keys; key++)
		set(find(key), key, 0);
}

static long step(uint64_t number)
{
	uint64_t key = 1 + mix(~number) % keys;
	struct record *record = find(key);

	if (record->key != key || !is_right(record))
		return -1;
	if (number % 2)
		set(record, key, record->writes + 1);
	return number % 2;
}

static long verify(void)
{
	size_t found = 0;
	long writes = 0;

	for (const struct record *record = records; record < records + slots; record++) {
		if (!record->key)
			continue;
		if (!is_right(record))
			return -1;
		found++;
		writes += record->writes;
	}
	return found == keys ? writes : -1;
}

const struct kind key_value = { "key-value", fill, step, verify };
