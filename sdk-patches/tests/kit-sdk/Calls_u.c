/* The untrusted bridge of ../hotcalls/Calls.edl, in the layout that `nestedsgx hotcalls` reads. */
#include "Calls_u.h"

static sgx_status_t serve(long (*function)(long), struct arguments *block)
{
	block->result = function(block->value);
	return SGX_SUCCESS;
}

static sgx_status_t Calls_hot_twice(void *block) { return serve(hot_twice, block); }
static sgx_status_t Calls_plain_twice(void *block) { return serve(plain_twice, block); }
static sgx_status_t Calls_hot_read(void *block) { return serve(hot_read, block); }
static sgx_status_t Calls_reenter(void *block) { return serve(reenter, block); }

static const struct {
	size_t count;
	void *functions[4];
} ocalls = {
	4,
	{
		(void*)Calls_hot_twice,
		(void*)Calls_plain_twice,
		(void*)Calls_hot_read,
		(void*)Calls_reenter,
	}
};

#define PACK struct arguments block = { .value = value }; sgx_status_t status
#define UNPACK *result = block.result; return status

sgx_status_t hot_next(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 0, &ocalls, &block);
	UNPACK;
}

sgx_status_t plain_next(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 1, &ocalls, &block);
	UNPACK;
}

sgx_status_t hot_stack(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 2, &ocalls, &block);
	UNPACK;
}

sgx_status_t hot_relay(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 3, &ocalls, &block);
	UNPACK;
}

sgx_status_t sum_hot(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 4, &ocalls, &block);
	UNPACK;
}

sgx_status_t sum_plain(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 5, &ocalls, &block);
	UNPACK;
}

sgx_status_t read_byte(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 6, &ocalls, &block);
	UNPACK;
}

sgx_status_t secret_address(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 7, &ocalls, &block);
	UNPACK;
}

sgx_status_t secret_intact(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 8, &ocalls, &block);
	UNPACK;
}

sgx_status_t private_spoil(sgx_enclave_id_t id, long *result, long value)
{
	PACK;
	status = sgx_ecall(id, 9, &ocalls, &block);
	UNPACK;
}
