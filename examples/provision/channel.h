/* The cryptography that the server and the enclave share: X25519, HKDF and AES-GCM. */
#ifndef PROVISION_CHANNEL_H
#define PROVISION_CHANNEL_H

#include <stdbool.h>
#include <stdint.h>

#define PUBLIC_KEY_BYTES 32
#define SECRET_BYTES 32

struct channel {
	/* A digest of both public keys. The enclave puts it in its report. */
	uint8_t binding[64];
	uint8_t key[16];
};

/* `private_key` is 32 random bytes, used once. */
void public_key_of(const uint8_t private_key[32], uint8_t public_key[PUBLIC_KEY_BYTES]);

enum side { SERVER, ENCLAVE };

bool agree(struct channel *, enum side, const uint8_t private_key[32],
	   const uint8_t server_key[PUBLIC_KEY_BYTES], const uint8_t enclave_key[PUBLIC_KEY_BYTES]);

struct box {
	uint8_t ciphertext[SECRET_BYTES], tag[16];
};

/* The nonce is fixed, so a key may close one box only. */
void close_box(struct box *, const uint8_t key[16], const uint8_t secret[SECRET_BYTES]);
bool open_box(const struct box *, const uint8_t key[16], uint8_t secret[SECRET_BYTES]);

#endif
