/* The enclaves that leaves are tried on. */
#ifndef BENCH_SUBJECT_H
#define BENCH_SUBJECT_H

#include <stdbool.h>

#include "host.h"
#include "interface.h"

/* Two threads, and a range that has room for 1,000 more pages. */
#define SMALL_IMAGE "small.enclave"
/* The same code, with a heap of more than 1,000 pages and the least EPC limit together. */
#define HEAP_IMAGE "heap.enclave"

/* Loads an enclave and enters it once, so that its first faults are over. */
void load_warm(struct enclave *, const char *image);
/* Ends the program unless the ECALL succeeds. */
void perform(struct enclave *, enum leaf_ecall, long count);

/* An enclave without pages, which is never mapped or initialised. Closing `fd` ends it. */
struct blank {
	int fd;
	long pages;
};

struct blank blank_open(void);
void blank_create(struct blank *);
/* Adds pages of zeros with one ioctl, or none for no pages. */
void blank_add(struct blank *, long pages, bool measured);

#endif
