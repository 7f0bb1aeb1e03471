/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Verifies NestedSGX quotes and bare AMD SEV-SNP reports. Link with -lnestedsgx_verify.
 *
 * Set a verifier up from one thread. After that, any number may call nestedsgx_verify() with it.
 * No function keeps a pointer that it is given.
 */
#ifndef NESTEDSGX_VERIFY_H
#define NESTEDSGX_VERIFY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct nestedsgx_verifier;
struct nestedsgx_verdict;

/*
 * An offline verifier with AMD's roots, which expects no identity. It refuses every quote until
 * "measurement", "id-key" or "author-key" names the firmware.
 */
struct nestedsgx_verifier *nestedsgx_verifier_new(void);
void nestedsgx_verifier_free(struct nestedsgx_verifier *verifier);

/*
 * The next five return NULL on success. On failure they return the reason, which lives as long as
 * the verifier, and the verifier refuses all evidence from then on: a mistyped expectation must
 * not become an unchecked one.
 */

/* Sets an expectation as the flag of `nestedsgx verify` does: ("mrenclave", "<hex>"). */
const char *nestedsgx_verifier_expect(struct nestedsgx_verifier *verifier, const char *name,
				      const char *value);
/* Sets the expectations in a TOML text, which can give lists. */
const char *nestedsgx_verifier_expect_toml(struct nestedsgx_verifier *verifier, const char *toml);
/* Adds certificates and revocation lists: PEM, DER or an extended report's table. */
const char *nestedsgx_verifier_add_certs(struct nestedsgx_verifier *verifier, const void *bytes,
					 size_t size);
/* The same from a file or a directory. */
const char *nestedsgx_verifier_load_certs(struct nestedsgx_verifier *verifier, const char *path);
/* Allows downloads from `url`, or from AMD if it is NULL, into the directory `cache`. */
const char *nestedsgx_verifier_fetch(struct nestedsgx_verifier *verifier, const char *url,
				     const char *cache);

/* Verifies at this time in place of the system's. */
void nestedsgx_verifier_set_time(struct nestedsgx_verifier *verifier, uint64_t unix_seconds);

/* Never returns NULL. The evidence may be binary, hex or base64. */
struct nestedsgx_verdict *nestedsgx_verify(const struct nestedsgx_verifier *verifier,
					   const void *evidence, size_t size);
void nestedsgx_verdict_free(struct nestedsgx_verdict *verdict);

bool nestedsgx_verdict_verified(const struct nestedsgx_verdict *verdict);

/* What the next five return lives as long as the verdict. */

/* The name of the cause, such as "expired", or NULL if the evidence is verified. */
const char *nestedsgx_verdict_cause(const struct nestedsgx_verdict *verdict);
/* What `nestedsgx verify` prints, without and with --json. */
const char *nestedsgx_verdict_text(const struct nestedsgx_verdict *verdict);
const char *nestedsgx_verdict_json(const struct nestedsgx_verdict *verdict);
/* The 64 bytes of report data (the enclave's, in a quote), or NULL unless verified. */
const uint8_t *nestedsgx_verdict_report_data(const struct nestedsgx_verdict *verdict);
/* The 384 bytes of an sgx_report_body_t, or NULL unless the evidence is a verified quote. */
const void *nestedsgx_verdict_enclave(const struct nestedsgx_verdict *verdict);

#ifdef __cplusplus
}
#endif

#endif
