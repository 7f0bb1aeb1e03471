/* An equi-join: builds a chained table of 100,000 rows at scale 1, and probes it with as many. */
#include "workloads.h"

#define ROWS 100000
#define JOINS 4

struct row {
	uint32_t key, payload, next;
};

static uint32_t bucket_of(uint32_t key, uint32_t buckets)
{
	return (uint64_t)(key * 2654435761u) * buckets >> 32;
}

uint64_t hash_join(long scale, void *heap)
{
	uint32_t count = ROWS * scale, *heads = heap;
	/* Row 0 ends a chain. */
	struct row *rows = (struct row *)(heads + count);
	uint64_t random = 1, sum = 0;

	for (int join = 0; join < JOINS; join++) {
		for (uint32_t i = 0; i < count; i++)
			heads[i] = 0;
		for (uint32_t i = 1; i <= count; i++) {
			uint32_t key = next_random(&random) % (2 * count), *head = &heads[bucket_of(key, count)];

			rows[i] = (struct row){ key, i, *head };
			*head = i;
		}
		for (uint32_t probe = 0; probe < count; probe++) {
			uint32_t key = next_random(&random) % (2 * count);

			for (uint32_t i = heads[bucket_of(key, count)]; i; i = rows[i].next)
				sum += rows[i].key == key ? rows[i].payload : 0;
		}
	}
	return sum;
}
