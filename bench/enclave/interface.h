/* The ECALLs of the benchmark's two enclaves. */
#ifndef BENCH_INTERFACE_H
#define BENCH_INTERFACE_H

#include <stdint.h>

/* leaves.c. The argument is a count, of repetitions or of the heap's first pages. 0 is success. */
enum leaf_ecall {
	DO_NOTHING,
	DO_OCALLS,
	DO_EGETKEY,
	DO_EREPORT,
	DO_ACCEPT_TRIMMED,
	DO_READ_BACKWARDS,
};

/* compute.c. A workload's argument is its scale, and its result a checksum that is never 0. */
enum compute_ecall {
	NBENCH,
	MEMORY,
	TLS,
	HASH_JOIN,
	SQLITE,
	TOUCH_HEAP,
	/* Gives the offset of an `outside_entry`, through which a copy of the image runs the same code. */
	FIND_OUTSIDE_ENTRY,
};

typedef long outside_entry(enum compute_ecall, long scale, uint8_t *heap, unsigned long heap_size);

#endif
