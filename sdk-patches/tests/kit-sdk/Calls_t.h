#pragma once
#include "sgx_edger8r.h"

long hot_next(long);
long plain_next(long);
long hot_stack(long);
long hot_relay(long);
long sum_hot(long);
long sum_plain(long);
long read_byte(long);
long secret_address(long);
long secret_intact(long);
long private_spoil(long);

sgx_status_t hot_twice(long *, long);
sgx_status_t plain_twice(long *, long);
sgx_status_t hot_read(long *, long);
sgx_status_t reenter(long *, long);
