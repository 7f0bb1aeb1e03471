/*
 * This folder gives the enclave kit the few calls of Intel's SDK that HotCalls use, so that CI tests
 * them in real enclaves without the SDK. `make compat` runs the same tests on the SDK itself.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint64_t sgx_enclave_id_t;

typedef enum {
	SGX_SUCCESS,
	SGX_ERROR_UNEXPECTED,
	SGX_ERROR_INVALID_PARAMETER,
	SGX_ERROR_INVALID_STATE = 5,
	SGX_ERROR_INVALID_FUNCTION = 0x1001,
	SGX_ERROR_OUT_OF_TCS = 0x1003,
	SGX_ERROR_ENCLAVE_CRASHED = 0x1006,
	SGX_ERROR_INVALID_ENCLAVE_ID = 0x2002,
	SGX_ERROR_INVALID_VERSION = 0x200d,
} sgx_status_t;

/* Every test call takes a long and returns one. */
struct arguments {
	long result, value;
};

struct ecall {
	void *function;
	uint8_t is_private, is_switchless;
};

/* What an ECALL brings: its arguments, and untrusted memory for those of its OCALLs. */
struct visit {
	void *arguments;
	struct arguments scratch;
};

sgx_status_t sgx_ecall(sgx_enclave_id_t, int index, const void *ocalls, void *arguments);
sgx_status_t sgx_ocall(unsigned int index, void *arguments);
void *sgx_ocalloc(size_t size);
