/* An enclave that draws a secret and never gives it out. It only says whether a guess is right. */
#include "vault.h"
#include "enclave.h"

static uint64_t secret[SECRET_BYTES / 8];
static bool has_secret;

static long generate(void)
{
	for (size_t i = 0; i < SECRET_BYTES / 8; i++) {
		bool drawn = false;

		while (!drawn)
			__asm__ volatile("rdrand %0" : "=r"(secret[i]), "=@ccc"(drawn));
	}
	has_secret = true;
	return (long)secret;
}

static long check_guess(const void *host)
{
	uint64_t guess[SECRET_BYTES / 8], difference = 0;

	/* Without this check the host could pass the secret's own address as its guess. */
	if (!has_secret || !copy_in(guess, host, sizeof(guess)))
		return -1;
	for (size_t i = 0; i < SECRET_BYTES / 8; i++)
		difference |= guess[i] ^ secret[i];
	return difference == 0;
}

static long report(void *host)
{
	_Alignas(512) struct sgx_target_info nobody = { 0 };
	_Alignas(512) struct sgx_report report = { 0 };
	_Alignas(128) uint8_t data[64] = { 0 };

	enclu(EREPORT, &nobody, data, &report);
	return copy_out(host, &report, sizeof(report)) ? 0 : -1;
}

long enclave_main(unsigned long function, void *argument)
{
	switch (function) {
	case VAULT_GENERATE:
		return generate();
	case VAULT_GUESS:
		return check_guess(argument);
	case VAULT_REPORT:
		return report(argument);
	default:
		return -1;
	}
}
