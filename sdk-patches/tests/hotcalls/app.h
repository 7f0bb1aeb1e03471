/* What the HotCalls test programs share. Each takes its enclave from $HOTCALLS_ENCLAVE. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "Calls_u.h"
#include "sgx_urts.h"

/* As many as the enclave is signed with. */
#define TCS_COUNT 12

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "%s:%d: %s", __FILE__, __LINE__, #condition))

static sgx_enclave_id_t enclave;
/* Which thread ran the last OCALL, and how many wait in one. */
static _Atomic pthread_t ocall_thread;
static atomic_int readers;
/* Makes a read fail that runs on this thread rather than on a responder. */
static _Thread_local bool decline_reads;

long hot_twice(long value)
{
	ocall_thread = pthread_self();
	return 2 * value;
}

long plain_twice(long value) { return hot_twice(value); }
long reenter(long unused) { return unused; }

long hot_read(long fd)
{
	unsigned char byte;

	if (decline_reads)
		return -EAGAIN;
	readers++;
	long result = read((int)fd, &byte, 1) == 1 ? byte : -errno;
	readers--;
	return result;
}

static inline long call(sgx_status_t (*ecall)(sgx_enclave_id_t, long *, long), long argument)
{
	long result;
	sgx_status_t status = ecall(enclave, &result, argument);

	if (status != SGX_SUCCESS)
		errx(1, "an ECALL failed with %#x", status);
	return result;
}

static inline void load(void)
{
	const char *path = getenv("HOTCALLS_ENCLAVE");

	CHECK(path && sgx_create_enclave(path, 1, NULL, NULL, &enclave, NULL) == SGX_SUCCESS);
}

static inline double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(function) { #function, function }

/* The protocol of tests/cases/case.c. A case that waits for something in vain ends by its time-out. */
static inline int run_cases(const struct test_case *cases, int argc, char **argv)
{
	for (; argc == 2 && cases->name; cases++) {
		if (!strcmp(argv[1], "--list")) {
			puts(cases->name);
		} else if (!strcmp(argv[1], cases->name)) {
			cases->run();
			return 0;
		}
	}
	return argc == 2 && !strcmp(argv[1], "--list") ? 0 : 2;
}
