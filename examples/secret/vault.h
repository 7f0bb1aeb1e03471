/* The vault's interface. */
#ifndef VAULT_H
#define VAULT_H

#include "sgx.h"

#define SECRET_BYTES 32

enum vault_function {
	/* Draws a new secret. Returns its address, which is no secret. */
	VAULT_GENERATE,
	/* Takes SECRET_BYTES, and returns whether they are the secret. */
	VAULT_GUESS,
	/* Fills a struct sgx_report with what the processor knows about the enclave. */
	VAULT_REPORT,
};

#endif
