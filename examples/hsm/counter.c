/* An enclave that only counts up, so that a restore shows as a number that comes twice. */
#include "counter.h"
#include "enclave.h"

static long count;

static struct sgx_report report_for(const struct sgx_target_info *target)
{
	_Alignas(512) struct sgx_target_info aligned = *target;
	_Alignas(512) struct sgx_report report = { 0 };
	_Alignas(128) uint8_t data[64] = { 0 };

	enclu(EREPORT, &aligned, data, &report);
	return report;
}

static long report(struct reporting *host)
{
	struct reporting call;

	if (!copy_in(&call, host, sizeof(call)))
		return -1;
	call.report = report_for(&call.target);
	return copy_out(host, &call, sizeof(call)) ? 0 : -1;
}

static bool get_key(const struct sealed *sealed, uint8_t key[16])
{
	_Alignas(512) struct sgx_key_request request = { KEY_SEAL, POLICY_MRSIGNER, .isvsvn = 0 };

	memcpy(request.cpusvn, sealed->cpusvn, sizeof(request.cpusvn));
	memcpy(request.keyid, sealed->keyid, sizeof(request.keyid));
	return !enclu(EGETKEY, &request, key, NULL);
}

static long seal(struct sealed *host)
{
	struct sgx_report self = report_for(&(struct sgx_target_info){ 0 });
	long secret[SECRET_BYTES / sizeof(long)] = { count };
	_Alignas(16) uint8_t key[16];
	struct sealed sealed = { 0 };

	/* A key closes one box, and boxes with one count are the same. */
	memcpy(sealed.keyid, &count, sizeof(count));
	memcpy(sealed.cpusvn, self.cpusvn, sizeof(sealed.cpusvn));
	if (!get_key(&sealed, key))
		return -1;
	close_box(&sealed.box, key, (uint8_t *)secret);
	return copy_out(host, &sealed, sizeof(sealed)) ? count : -1;
}

static long unseal(const struct sealed *host)
{
	long secret[SECRET_BYTES / sizeof(long)];
	_Alignas(16) uint8_t key[16];
	struct sealed sealed;

	if (!copy_in(&sealed, host, sizeof(sealed)) || !get_key(&sealed, key))
		return -1;
	return open_box(&sealed.box, key, (uint8_t *)secret) ? secret[0] : -1;
}

long enclave_main(unsigned long function, void *argument)
{
	switch (function) {
	case COUNTER_NEXT:
		return ++count;
	case COUNTER_REPORT:
		return report(argument);
	case COUNTER_SEAL:
		return seal(argument);
	case COUNTER_UNSEAL:
		return unseal(argument);
	default:
		return -1;
	}
}
