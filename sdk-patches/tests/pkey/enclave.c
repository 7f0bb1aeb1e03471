/* Protection keys in an enclave built with Intel's SDK, whose own handlers take the fault. */
#include <sgx_trts_exception.h>

#include "Keys_t.h"
#include "enclave_pkey.h"

#define PAGE_FAULT_KEY 0x20

static volatile long secret[512] __attribute__((aligned(4096))) = { 42 };
static volatile int faulted;
static long key;

static int note_and_open(sgx_exception_info_t *info)
{
	if (info->exception_vector != SGX_EXCEPTION_VECTOR_PF ||
	    !(info->exinfo.error_code & PAGE_FAULT_KEY) || info->exinfo.faulting_address != (uint64_t)secret)
		return EXCEPTION_CONTINUE_SEARCH;
	faulted = 1;
	enclave_pkey_set(key, 0);
	return EXCEPTION_CONTINUE_EXECUTION;
}

long lock(void)
{
	if (!sgx_register_exception_handler(1, note_and_open) || enclave_pkey_enable() < 0)
		return -1;
	key = enclave_pkey_alloc(ENCLAVE_PKEY_DISABLE_ACCESS);
	return key < 0 ? key : enclave_pkey_mprotect((void *)secret, sizeof(secret), key);
}

/* Returns the secret, negated if reading it faulted. The rights have to last across an OCALL. */
long peek(int open)
{
	faulted = 0;
	if (open)
		enclave_pkey_set(key, 0);
	step_outside();
	long value = secret[0];

	enclave_pkey_set(key, ENCLAVE_PKEY_DISABLE_ACCESS);
	return faulted ? -value : value;
}
