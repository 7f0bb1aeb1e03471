/*
 * An equijoin. One relation is a hash table, and the other is scanned: a step probes for its next
 * rows, of which half have a match, and counts each match in the table.
 */
#include "kind.h"

#define COLUMNS 14
#define ROWS_A_STEP 4

static struct row {
	uint64_t key, matches, columns[COLUMNS];
} *table, *scanned;
static size_t slots, inner_rows, outer_rows;

static struct row *probe(uint64_t key)
{
	size_t slot = mix(key) % slots;

	while (table[slot].key && table[slot].key != key)
		slot = (slot + 1) % slots;
	return &table[slot];
}

static void make(struct row *row, uint64_t key)
{
	row->key = key;
	row->matches = 0;
	for (size_t i = 0; i < COLUMNS; i++)
		row->columns[i] = mix(key) * (2 * i + 1);
}

static bool is_right(const struct row *row, uint64_t key)
{
	uint64_t wrong = row->key ^ key;

	for (size_t i = 0; i < COLUMNS; i++)
		wrong |= row->columns[i] ^ mix(key) * (2 * i + 1);
	return !wrong;
}

static uint64_t outer_key(size_t row)
{
	return 1 + mix(~row) % (2 * inner_rows);
}

static void fill(void *heap, size_t bytes)
{
	outer_rows = bytes / sizeof(*table) / 4;
	slots = 3 * outer_rows;
	inner_rows = 2 * outer_rows;
	table = heap;
	scanned = table + slots;
	for (size_t slot = 0; slot < slots; slot++)
		table[slot].key = 0;
	for (uint64_t key = 1; key <= inner_rows; key++)
		make(probe(key), key);
	for (size_t row = 0; row < outer_rows; row++)
		make(&scanned[row], outer_key(row));
}

static long step(uint64_t number)
{
	long matches = 0;

	for (size_t i = 0; i < ROWS_A_STEP; i++) {
		size_t row = (number * ROWS_A_STEP + i) % outer_rows;
		uint64_t key = outer_key(row);
		struct row *match = probe(scanned[row].key);

		if (!is_right(&scanned[row], key) ||
		    (key <= inner_rows ? !is_right(match, key) : match->key != 0))
			return -1;
		if (match->key) {
			match->matches++;
			matches++;
		}
	}
	return matches;
}

static long verify(void)
{
	size_t found = 0;
	long matches = 0;

	for (const struct row *row = table; row < table + slots; row++) {
		if (!row->key)
			continue;
		if (!is_right(row, row->key))
			return -1;
		found++;
		matches += row->matches;
	}
	for (size_t row = 0; row < outer_rows; row++)
		if (!is_right(&scanned[row], outer_key(row)))
			return -1;
	return found == inner_rows ? matches : -1;
}

const struct kind hash_join = { "hash-join", fill, step, verify };
