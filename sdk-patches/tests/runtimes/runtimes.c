/* What third-party runtimes take for granted, checked without them. */
#include <cpuid.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

void sgx_oc_cpuidex(int registers[4], int leaf, int subleaf);

/* SGX SSL aborts under another vendor, and chooses its code by the other leaves. */
CASE(the_vendor_library_changes_only_the_vendor)
{
	int told[4], real[4];

	sgx_oc_cpuidex(told, 0, 0);
	CHECK_EQ(told[0], (int)__get_cpuid_max(0, NULL));
	CHECK(!memcmp((int[]){ told[1], told[3], told[2] }, "GenuineIntel", 12));
	sgx_oc_cpuidex(told, 0x12, 1);
	__cpuid_count(0x12, 1, real[0], real[1], real[2], real[3]);
	CHECK(!memcmp(told, real, sizeof(real)));
}

static long cache_bytes(int index)
{
	char path[64];
	long kibibytes;

	snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
	FILE *size = fopen(path, "r");

	CHECK(size && fscanf(size, "%ldK", &kibibytes) == 1 && !fclose(size));
	return kibibytes << 10;
}

/* Gramine calls the processor Intel's, so glibc reads these leaves there. */
CASE(intels_leaves_give_the_caches_that_linux_finds_in_amds)
{
	unsigned int eax, ebx, ecx, edx;

	__cpuid(2, eax, ebx, ecx, edx);
	CHECK_EQ(eax, 0xff01);
	for (int i = 0; i < 4; i++) {
		__cpuid_count(4, i, eax, ebx, ecx, edx);
		CHECK_EQ(((ebx >> 22) + 1L) * ((ebx & 0xfff) + 1) * (ecx + 1), cache_bytes(i));
	}
	__cpuid_count(4, 4, eax, ebx, ecx, edx);
	CHECK_EQ(eax, 0);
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
