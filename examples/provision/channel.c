/* BearSSL's defaults choose their code by CPUID, which an enclave cannot run. So each is named. */
#include <bearssl.h>

#include "channel.h"

static const char label[] = "NestedSGX provisioning example 1";

void public_key_of(const uint8_t private_key[32], uint8_t public_key[PUBLIC_KEY_BYTES])
{
	br_ec_c25519_m31.mulgen(public_key, private_key, 32, BR_EC_curve25519);
}

bool agree(struct channel *channel, enum side side, const uint8_t private_key[32],
	   const uint8_t server_key[PUBLIC_KEY_BYTES], const uint8_t enclave_key[PUBLIC_KEY_BYTES])
{
	uint8_t shared[PUBLIC_KEY_BYTES];
	br_sha512_context hash;
	br_hkdf_context hkdf;

	br_sha512_init(&hash);
	br_sha512_update(&hash, label, sizeof(label));
	br_sha512_update(&hash, server_key, PUBLIC_KEY_BYTES);
	br_sha512_update(&hash, enclave_key, PUBLIC_KEY_BYTES);
	br_sha512_out(&hash, channel->binding);

	memcpy(shared, side == SERVER ? enclave_key : server_key, sizeof(shared));
	if (!br_ec_c25519_m31.mul(shared, sizeof(shared), private_key, 32, BR_EC_curve25519))
		return false;
	br_hkdf_init(&hkdf, &br_sha256_vtable, channel->binding, sizeof(channel->binding));
	br_hkdf_inject(&hkdf, shared, sizeof(shared));
	br_hkdf_flip(&hkdf);
	br_hkdf_produce(&hkdf, label, sizeof(label), channel->key, sizeof(channel->key));
	return true;
}

struct cipher {
	br_aes_ct64_ctr_keys aes;
	br_gcm_context gcm;
};

static void run_cipher(struct cipher *cipher, const uint8_t key[16], bool encrypt,
		       const uint8_t *from, uint8_t *to)
{
	static const uint8_t nonce[12];

	br_aes_ct64_ctr_init(&cipher->aes, key, 16);
	br_gcm_init(&cipher->gcm, &cipher->aes.vtable, br_ghash_ctmul64);
	br_gcm_reset(&cipher->gcm, nonce, sizeof(nonce));
	br_gcm_flip(&cipher->gcm);
	br_gcm_run(&cipher->gcm, encrypt, memcpy(to, from, SECRET_BYTES), SECRET_BYTES);
}

void close_box(struct box *box, const uint8_t key[16], const uint8_t secret[SECRET_BYTES])
{
	struct cipher cipher;

	run_cipher(&cipher, key, true, secret, box->ciphertext);
	br_gcm_get_tag(&cipher.gcm, box->tag);
}

bool open_box(const struct box *box, const uint8_t key[16], uint8_t secret[SECRET_BYTES])
{
	struct cipher cipher;

	run_cipher(&cipher, key, false, box->ciphertext, secret);
	return br_gcm_check_tag(&cipher.gcm, box->tag);
}
