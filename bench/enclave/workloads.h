/*
 * Work that needs no call out, so that it runs alike inside and outside an enclave. At scale 1 each
 * takes some tens of millions of instructions. Each returns a checksum, or 0 if it failed.
 */
#ifndef BENCH_WORKLOADS_H
#define BENCH_WORKLOADS_H

#include <stddef.h>
#include <stdint.h>

/* The heap has room for scale 10. */
uint64_t nbench(long scale, void *heap);
uint64_t memory_bandwidth(long scale, void *heap);
uint64_t tls_cryptography(long scale, void *heap);
uint64_t hash_join(long scale, void *heap);
uint64_t sqlite_workload(long scale, void *heap);

/* Knuth's linear congruential generator. */
static inline uint32_t next_random(uint64_t *state)
{
	*state = *state * 6364136223846793005u + 1442695040888963407u;
	return *state >> 32;
}

#endif
