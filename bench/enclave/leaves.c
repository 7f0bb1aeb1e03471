/* The enclave's half of the calls and leaves that are measured. It holds nothing secret. */
#include "enclave.h"
#include "interface.h"

static _Alignas(512) struct sgx_report report;
static _Alignas(512) struct sgx_target_info target;
static _Alignas(512) struct sgx_key_request request;
static _Alignas(128) uint8_t report_data[64], key[16];

static long get_seal_keys(long count)
{
	long status = 0;

	enclu(EREPORT, &target, report_data, &report);
	request.keyname = KEY_SEAL;
	request.keypolicy = POLICY_MRENCLAVE;
	memcpy(request.cpusvn, report.cpusvn, sizeof(request.cpusvn));
	/* A new KEYID each time, as when data is sealed. */
	while (count-- && !status) {
		memcpy(request.keyid, key, sizeof(key));
		status = enclu(EGETKEY, &request, key, NULL);
	}
	return status;
}

static long accept_trimmed(long pages)
{
	static const struct sgx_secinfo trimmed = { .flags = SGX_TRIM | SGX_MODIFIED };
	long status = 0;

	while (pages-- && !status)
		status = enclu(EACCEPT, &trimmed, enclave_heap() + pages * SGX_PAGE, NULL);
	return status;
}

long enclave_main(unsigned long function, void *argument)
{
	long count = (long)argument, status = 0;

	switch (function) {
	case DO_NOTHING:
		return 0;
	case DO_OCALLS:
		while (count-- && !status)
			status = ocall(0, NULL, 0);
		return status;
	case DO_EGETKEY:
		return get_seal_keys(count);
	case DO_EREPORT:
		while (count--)
			enclu(EREPORT, &target, report_data, &report);
		return 0;
	case DO_ACCEPT_TRIMMED:
		return accept_trimmed(count);
	case DO_READ_BACKWARDS:
		while (count--)
			status |= ((volatile uint8_t *)enclave_heap())[count * SGX_PAGE];
		return status;
	}
	return -1;
}
