/* Prints the seal key of an enclave that, like Gramine, stores no CPUSVN and asks with today's. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "../enclaves/probe.h"
#include "host.h"

int main(int argc, char **argv)
{
	struct sgx_key_request wanted = { .keyname = KEY_SEAL, .keypolicy = POLICY_MRENCLAVE };
	struct sgx_report self;
	struct enclave probe;
	uint64_t key[2];
	struct request report = { .a = (uintptr_t)&self };
	struct request get_key = { .a = (uintptr_t)&wanted, .b = (uintptr_t)key };

	if (argc != 2)
		errx(2, "usage: %s PROBE.enclave", argv[0]);
	enclave_load(&probe, argv[1]);
	enclave_call(&probe, 0, REPORT, &report);
	memcpy(wanted.cpusvn, self.cpusvn, sizeof(wanted.cpusvn));
	enclave_call(&probe, 0, GET_KEY, &get_key);
	if (report.faults || get_key.faults || get_key.value)
		errx(1, "EGETKEY failed with %lu", get_key.value);
	printf("%016lx%016lx\n", key[0], key[1]);
	return 0;
}
