/* Driving the test enclaves. */
#ifndef TESTS_SUBJECT_H
#define TESTS_SUBJECT_H

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cases/case.h"
#include "../enclaves/bare.h"
#include "../enclaves/probe.h"
#include "host.h"

#define MIB (1ul << 20)
#define READ_WRITE (PROT_READ | PROT_WRITE)

/* The image NAME.enclave of tests/build.mk: only opened, or ready to be called. */
struct enclave *open_image(const char *name);
struct enclave *load(const char *name);
void unload(struct enclave *);

uint8_t *heap_of(const struct enclave *);

struct request ask(struct enclave *, unsigned int thread, enum probe_function, struct request);

#define OPERANDS_(a_, b_, c_, d_, ...) \
	.a = (uint64_t)(a_), .b = (uint64_t)(b_), .c = (uint64_t)(c_), .d = (uint64_t)(d_)
#define OPERANDS(...) OPERANDS_(__VA_ARGS__, 0, 0, 0, 0)

/* probe(enclave, function, operands...) gives the whole answer, from thread 0. */
#define probe(e, function, ...) ask(e, 0, function, (struct request){ OPERANDS(__VA_ARGS__) })
/* The same for a function that must not fault. Gives its value. */
#define run(...) value_of(probe(__VA_ARGS__), __FILE__, __LINE__)
uint64_t value_of(struct request, const char *file, int line);

/* The error code of a page fault at this address. Fails after anything else. */
#define page_fault(answer, address) page_fault_of(answer, (uint64_t)(address), __FILE__, __LINE__)
uint32_t page_fault_of(struct request, uint64_t address, const char *file, int line);

/* A thread of the process that is in a call to the probe, which counts until it is stopped. */
struct visitor {
	struct enclave *enclave;
	unsigned int thread;
	enum probe_function function;
	struct request request;
	pthread_t id;
	volatile uint64_t count, stop;
};

void start_visit(struct visitor *);
/* Starts COUNT or HOLD_STATE, and returns once it runs. */
void start_counting(struct visitor *, struct enclave *, unsigned int thread, enum probe_function);
struct request end_visit(struct visitor *);

/* The registers that pass through an entry, in both directions. */
struct operands {
	uint64_t rdi, rsi, rdx, r8;
};

/* EENTER by the program's own ENCLU, which is at `raw_aep`. Exceptions arrive as signals. */
void raw_enter(void *tcs, struct operands *);
extern const char raw_aep[];
/* RSP and RBP at this thread's last raw_enter(). */
extern _Thread_local uint64_t raw_rsp, raw_rbp;

/* Calls the bare enclave with raw_enter(). */
struct operands bare(struct enclave *, uint64_t function, uint64_t rsi);

void on_signal(int signal, void (*handler)(int, siginfo_t *, void *), int flags);
/* SIGALRM for the process every so many microseconds. 0 stops it. */
void tick_every(long microseconds);

#endif
