/* What third-party runtimes take for granted, checked without them. */
#include <cpuid.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#include "case.h"
#include "host.h"

CASE(an_enclave_can_restore_vector_state_from_the_compacted_format)
{
	struct enclave enclave;

	CHECK(!enclave_open(&enclave, beside_program("enclave.enclave")));
	enclave.secs.attributes.xfrm = 7;
	enclave.secs.miscselect = 1;
	enclave_start(&enclave);
	CHECK_EQ(enclave_call(&enclave, 0, 0, NULL), 0);
	CHECK_EQ(enclave_call(&enclave, 0, 2, NULL), 10);
	CHECK_EQ(enclave_call(&enclave, 0, 6, NULL), 12);
	CHECK_EQ(enclave_call(&enclave, 0, 8, NULL), -1);
}

/* Occlum's script runs it, and as root it reads the BIOS area through /dev/mem. */
CASE(lscpu_leaves_the_machine_running)
{
	CHECK_EQ(system("lscpu >/dev/null"), 0);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Without these, Gramine leaves the enclave for each reading of the clock. */
CASE(cpuid_gives_the_rate_of_an_invariant_tsc)
{
	unsigned int denominator, numerator, hertz, edx;
	double ratio;

	__cpuid(0x80000007, denominator, numerator, hertz, edx);
	CHECK(edx & 1 << 8);
	CHECK(__get_cpuid(0x15, &denominator, &numerator, &hertz, &edx));
	CHECK(denominator && numerator && hertz);
	do {
		double start = now();
		uint64_t ticks = __rdtsc();

		usleep(300000);
		ticks = __rdtsc() - ticks;
		ratio = ticks / (now() - start) / ((double)hertz * numerator / denominator);
	} while (ratio < 0.95 || ratio > 1.05);
}
