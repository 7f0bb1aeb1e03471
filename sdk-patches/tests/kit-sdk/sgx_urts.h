#pragma once
#include "sgx_edger8r.h"

sgx_status_t sgx_create_enclave(const char *path, int debug, void *token, int *updated,
				sgx_enclave_id_t *id, void *attributes);
sgx_status_t sgx_destroy_enclave(sgx_enclave_id_t id);
