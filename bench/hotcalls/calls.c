/*
 * Times listed against unlisted calls that do the same, in turns within one process. The samples are
 * short and the best counts, so that other work on the machine matters little. It prints JSON.
 */
#include <math.h>

#include "app.h"

#define ROUNDS 10
#define SAMPLES 20
/* Enough to wake a responder, and to hide the one ECALL around a sample of hot OCALLs. */
#define HOT_CALLS 1000
#define ORDINARY_CALLS 4

static void hot_ecalls(long count) { while (count--) call(hot_next, count); }
static void plain_ecalls(long count) { while (count--) call(plain_next, count); }
static void hot_ocalls(long count) { call(sum_hot, count); }
static void plain_ocalls(long count) { call(sum_plain, count); }

/* Lowers `best` to the microseconds that a call takes in any of some samples. */
static void sample(void (*run)(long), long calls, double *best)
{
	for (int i = 0; i < SAMPLES; i++) {
		double start = seconds(CLOCK_MONOTONIC), each;

		run(calls);
		each = (seconds(CLOCK_MONOTONIC) - start) * 1e6 / (double)calls;
		if (each < *best)
			*best = each;
	}
}

static void compare(const char *kind, void (*plain)(long), void (*hot)(long))
{
	long processors = sysconf(_SC_NPROCESSORS_ONLN);
	double plain_us = INFINITY, hot_us = INFINITY;

	for (int i = 0; i < ROUNDS; i++) {
		sample(plain, ORDINARY_CALLS, &plain_us);
		sample(hot, processors > 1 ? HOT_CALLS : ORDINARY_CALLS, &hot_us);
	}
	printf("\"%s\": {\"ordinary\": %.3f, \"listed\": %.3f}", kind, plain_us, hot_us);
}

int main(void)
{
	load();
	putchar('{');
	compare("ecall", plain_ecalls, hot_ecalls);
	putchar(',');
	compare("ocall", plain_ocalls, hot_ocalls);
	puts("}");
	return 0;
}
