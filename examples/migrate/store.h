/* Between the key-value enclave and its server. */
#ifndef STORE_H
#define STORE_H

#include <stdint.h>

enum {
	/* Empties the table, and leaves none of its pages zero. */
	STORE_CLEAR,
	/* Takes a struct pair. Gives the key's old value, 0 if it had none, or -1 if it is full. */
	STORE_SET,
	STORE_GET,
	/* Stays in the enclave for good. It returns only if its registers and memory disagree. */
	STORE_WATCH,
	/* Gives a hash of the enclave's sealing key. */
	STORE_KEY_HASH,
	/* The same, for a CPUSVN of zeros. */
	STORE_OLD_KEY_HASH,
};

/* Neither is 0. */
struct pair {
	uint64_t key, value;
};

#endif
