/* What each kind of workload provides. Its items count how often they were written. */
#ifndef KIND_H
#define KIND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "workload.h"

struct kind {
	char name[WORKLOAD_NAME_BYTES];
	/* The heap is page-aligned, and has at least 64 KiB. */
	void (*fill)(void *heap, size_t bytes);
	/* Gives how many writes it made, or -1 if what it read was wrong. */
	long (*step)(uint64_t number);
	/* Gives the sum of all items' writes, or -1 if one is wrong. */
	long (*verify)(void);
};

extern const struct kind key_value, btree, hash_join, graph_search, zeros;

/* A permutation of the 64-bit numbers, which keeps only 0 at 0. */
static inline uint64_t mix(uint64_t number)
{
	number *= 0x9e3779b97f4a7c15;
	number ^= number >> 32;
	number *= 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}

#endif
