/* Times listed against unlisted calls that do the same, in turns within one process. */
#include "app.h"

#define ROUNDS 7

static void hot_ecalls(long count) { while (count--) call(hot_next, count); }
static void plain_ecalls(long count) { while (count--) call(plain_next, count); }
static void hot_ocalls(long count) { call(sum_hot, count); }
static void plain_ocalls(long count) { call(sum_plain, count); }

/* Microseconds a call over a third of a second, with the time that it takes to wake a responder. */
static double measure(void (*run)(long))
{
	double start = seconds(CLOCK_MONOTONIC), elapsed;
	long calls = 0;

	do {
		run(500);
		calls += 500;
		elapsed = seconds(CLOCK_MONOTONIC) - start;
	} while (elapsed < 0.33);
	return elapsed * 1e6 / (double)calls;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void compare(const char *kind, void (*plain)(long), void (*hot)(long))
{
	double plain_us[ROUNDS], hot_us[ROUNDS];

	for (int i = 0; i < ROUNDS; i++) {
		plain_us[i] = measure(plain);
		hot_us[i] = measure(hot);
	}
	qsort(plain_us, ROUNDS, sizeof(double), ascending);
	qsort(hot_us, ROUNDS, sizeof(double), ascending);
	printf("%s, %ld vCPU: ordinary %.1f us, listed %.1f us, ratio %.2f (medians of %d)\n", kind,
	       sysconf(_SC_NPROCESSORS_ONLN), plain_us[ROUNDS / 2], hot_us[ROUNDS / 2],
	       plain_us[ROUNDS / 2] / hot_us[ROUNDS / 2], ROUNDS);
}

int main(void)
{
	load();
	compare("ECALL", plain_ecalls, hot_ecalls);
	compare("OCALL", plain_ocalls, hot_ocalls);
	return 0;
}
