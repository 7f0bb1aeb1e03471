/* The cryptography of a TLS connection, by BearSSL: a handshake's, then that of 256 KiB of records. */
#include <bearssl.h>

#include "workloads.h"

#define RECORD_BYTES 16384
#define RECORDS 16

/* Turns `secret` into the next one. */
static int handshake(uint8_t secret[32])
{
	const br_ec_impl *p256 = &br_ec_p256_m31, *x25519 = &br_ec_c25519_m31;
	uint8_t scalar[32] = { 1 }, point[BR_EC_KBUF_PUB_MAX_SIZE], signature[64], share[32];
	br_ec_private_key key = { BR_EC_secp256r1, scalar, sizeof(scalar) };
	br_ec_public_key public_key;

	br_ec_compute_pub(p256, &public_key, point, &key);
	size_t size = br_ecdsa_i31_sign_raw(p256, &br_sha256_vtable, secret, &key, signature);

	if (!br_ecdsa_i31_vrfy_raw(p256, secret, 32, &public_key, signature, size))
		return 0;
	x25519->mulgen(share, secret, 32, BR_EC_curve25519);
	memcpy(secret, share, 32);
	return x25519->mul(secret, 32, signature, 32, BR_EC_curve25519);
}

static void protect(uint8_t secret[32], uint8_t *record)
{
	const uint8_t nonce[12] = { 0 };
	br_aes_x86ni_ctr_keys aes;
	br_sha256_context hash;
	br_gcm_context gcm;
	uint8_t tags[32];

	br_aes_x86ni_ctr_init(&aes, secret, 32);
	br_gcm_init(&gcm, &aes.vtable, br_ghash_pclmul);
	br_gcm_reset(&gcm, nonce, sizeof(nonce));
	br_gcm_flip(&gcm);
	br_gcm_run(&gcm, 1, record, RECORD_BYTES);
	br_gcm_get_tag(&gcm, tags);
	br_poly1305_ctmul_run(secret, nonce, record, RECORD_BYTES, nonce, 0, tags + 16, br_chacha20_ct_run, 1);

	br_sha256_init(&hash);
	br_sha256_update(&hash, record, RECORD_BYTES);
	br_sha256_update(&hash, tags, sizeof(tags));
	br_sha256_out(&hash, secret);
}

uint64_t tls_cryptography(long scale, void *heap)
{
	uint8_t secret[32] = { 1 };
	uint64_t sum;

	memset(heap, 0, RECORD_BYTES);
	while (scale--) {
		if (!handshake(secret))
			return 0;
		for (int i = 0; i < RECORDS; i++)
			protect(secret, heap);
	}
	memcpy(&sum, secret, sizeof(sum));
	return sum;
}
