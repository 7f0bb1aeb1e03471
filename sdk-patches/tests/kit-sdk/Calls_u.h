#pragma once
#include "sgx_edger8r.h"

sgx_status_t hot_next(sgx_enclave_id_t, long *, long);
sgx_status_t plain_next(sgx_enclave_id_t, long *, long);
sgx_status_t hot_stack(sgx_enclave_id_t, long *, long);
sgx_status_t hot_relay(sgx_enclave_id_t, long *, long);
sgx_status_t sum_hot(sgx_enclave_id_t, long *, long);
sgx_status_t sum_plain(sgx_enclave_id_t, long *, long);
sgx_status_t read_byte(sgx_enclave_id_t, long *, long);
sgx_status_t secret_address(sgx_enclave_id_t, long *, long);
sgx_status_t secret_intact(sgx_enclave_id_t, long *, long);
sgx_status_t private_spoil(sgx_enclave_id_t, long *, long);

long hot_twice(long);
long plain_twice(long);
long hot_read(long);
long reenter(long);
