#pragma once
#include "sgx_edger8r.h"

int sgx_is_outside_enclave(const void *address, size_t size);
int sgx_is_enclave_crashed(void);
