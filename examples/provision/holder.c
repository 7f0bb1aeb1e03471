/* An enclave that is given a secret, seals it, and signs with it. The secret never leaves. */
#include <bearssl.h>

#include "enclave.h"
#include "protocol.h"

#define SEALED_FORMAT 1

static struct channel channel;
static bool has_channel;

static void draw(uint8_t bytes[32])
{
	for (size_t at = 0; at < 32; at += 8) {
		bool drawn = false;
		uint64_t word;

		while (!drawn)
			__asm__ volatile("rdrand %0" : "=r"(word), "=@ccc"(drawn));
		memcpy(bytes + at, &word, 8);
	}
}

static struct sgx_report report_for(const struct sgx_target_info *target, const uint8_t data[64])
{
	_Alignas(512) struct sgx_target_info aligned_target = *target;
	_Alignas(512) struct sgx_report report = { 0 };
	_Alignas(128) uint8_t aligned_data[64];

	enclu(EREPORT, &aligned_target, memcpy(aligned_data, data, 64), &report);
	return report;
}

/* The file gives only the versions and the key ID. Who may have the key is decided here. */
static long seal_key(const struct sealed *sealed, uint8_t key[16])
{
	_Alignas(512) struct sgx_key_request request = {
		.keyname = KEY_SEAL,
		.keypolicy = POLICY_MRSIGNER,
		.isvsvn = sealed->isvsvn,
		.attributemask = { SGX_INIT | SGX_DEBUG | SGX_MODE64BIT, 0 },
	};

	memcpy(request.cpusvn, sealed->cpusvn, sizeof(request.cpusvn));
	memcpy(request.keyid, sealed->keyid, sizeof(request.keyid));
	return enclu(EGETKEY, &request, key, NULL);
}

static long seal(struct sealed *sealed, const uint8_t secret[SECRET_BYTES])
{
	struct sgx_report self = report_for(&(struct sgx_target_info){ 0 }, (uint8_t[64]){ 0 });
	_Alignas(16) uint8_t key[16] = { 0 };
	long error;

	sealed->format = SEALED_FORMAT;
	sealed->isvsvn = self.isvsvn;
	memcpy(sealed->cpusvn, self.cpusvn, sizeof(sealed->cpusvn));
	draw(sealed->keyid);
	error = seal_key(sealed, key);
	if (!error)
		close_box(&sealed->box, key, secret);
	return error;
}

static long unseal(const struct sealed *sealed, uint8_t secret[SECRET_BYTES])
{
	_Alignas(16) uint8_t key[16] = { 0 };
	long error = sealed->format == SEALED_FORMAT ? seal_key(sealed, key) : BAD_CALL;

	if (error)
		return error;
	return open_box(&sealed->box, key, secret) ? DONE : WRONG_KEY;
}

static long greet(struct greet *call)
{
	uint8_t private_key[32];

	draw(private_key);
	public_key_of(private_key, call->enclave_key);
	has_channel = agree(&channel, ENCLAVE, private_key, call->server_key, call->enclave_key);
	if (!has_channel)
		return BAD_CALL;
	call->report = report_for(&call->quoting_target, channel.binding);
	return DONE;
}

static long accept(struct accept *call)
{
	uint8_t secret[SECRET_BYTES];

	if (!has_channel)
		return BAD_CALL;
	has_channel = false;
	return open_box(&call->secret, channel.key, secret) ? seal(&call->sealed, secret) : WRONG_KEY;
}

static long reseal(struct reseal *call)
{
	uint8_t secret[SECRET_BYTES];

	return unseal(&call->sealed, secret) ?: seal(&call->sealed, secret);
}

static long sign(struct sign *call)
{
	uint8_t secret[SECRET_BYTES];
	long error = call->size <= MAX_MESSAGE ? unseal(&call->sealed, secret) : BAD_CALL;
	br_hmac_key_context key;
	br_hmac_context hmac;

	if (error)
		return error;
	br_hmac_key_init(&key, &br_sha256_vtable, secret, sizeof(secret));
	br_hmac_init(&hmac, &key, 0);
	br_hmac_update(&hmac, call->message, call->size);
	br_hmac_out(&hmac, call->mac);
	return DONE;
}

/* Works on a copy, which the host cannot change between a check and a use. */
#define SERVE(function, host)                                            \
	({                                                               \
		struct function call;                                    \
		long outcome = BAD_CALL;                                 \
		if (copy_in(&call, host, sizeof(call)))                  \
			outcome = function(&call);                       \
		if (outcome == DONE && !copy_out(host, &call, sizeof(call))) \
			outcome = BAD_CALL;                              \
		outcome;                                                 \
	})

long enclave_main(unsigned long function, void *argument)
{
	switch (function) {
	case HOLDER_GREET:
		return SERVE(greet, argument);
	case HOLDER_ACCEPT:
		return SERVE(accept, argument);
	case HOLDER_RESEAL:
		return SERVE(reseal, argument);
	case HOLDER_SIGN:
		return SERVE(sign, argument);
	default:
		return BAD_CALL;
	}
}
