/*
 * Protection keys in an enclave built with Intel's SDK. Its memory manager takes a key's fault for
 * a spurious one and retries for ever, unless the pages were allocated with a handler of their own.
 */
#include <sgx_mm.h>

#include "Keys_t.h"
#include "enclave_pkey.h"

#define PAGE_BYTES 4096
#define PAGE_FAULT_KEY 0x20

static volatile long *secret;
static volatile int faulted;
static long key;

static int note_and_open(const sgx_pfinfo *fault, void *unused)
{
	(void)unused;
	if (!(fault->pfec.errcd & PAGE_FAULT_KEY) || fault->maddr != (uint64_t)secret)
		return SGX_MM_EXCEPTION_CONTINUE_SEARCH;
	faulted = 1;
	enclave_pkey_set(key, 0);
	return SGX_MM_EXCEPTION_CONTINUE_EXECUTION;
}

long lock(void)
{
	void *page;

	if (sgx_mm_alloc(NULL, PAGE_BYTES, SGX_EMA_COMMIT_NOW, note_and_open, NULL, &page) ||
	    enclave_pkey_enable() < 0)
		return -1;
	secret = page;
	secret[0] = 42;
	key = enclave_pkey_alloc(ENCLAVE_PKEY_DISABLE_ACCESS);
	return key < 0 ? key : enclave_pkey_mprotect(page, PAGE_BYTES, key);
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
