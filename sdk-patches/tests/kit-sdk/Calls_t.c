/* The trusted bridge of ../hotcalls/Calls.edl, in the layout that `nestedsgx hotcalls` reads. */
#include "Calls_t.h"
#include "sgx_trts.h"

typedef struct ms_hot_read_t {
	long ms_retval;
	long ms_fd;
} __attribute__((may_alias)) ms_hot_read_t;

static sgx_status_t serve(long (*function)(long), struct arguments *block)
{
	if (!block || !sgx_is_outside_enclave(block, sizeof(*block)))
		return SGX_ERROR_INVALID_PARAMETER;
	block->result = function(block->value);
	return SGX_SUCCESS;
}

static sgx_status_t sgx_hot_next(void *block) { return serve(hot_next, block); }
static sgx_status_t sgx_plain_next(void *block) { return serve(plain_next, block); }
static sgx_status_t sgx_hot_stack(void *block) { return serve(hot_stack, block); }
static sgx_status_t sgx_hot_relay(void *block) { return serve(hot_relay, block); }
static sgx_status_t sgx_sum_hot(void *block) { return serve(sum_hot, block); }
static sgx_status_t sgx_sum_plain(void *block) { return serve(sum_plain, block); }
static sgx_status_t sgx_read_byte(void *block) { return serve(read_byte, block); }
static sgx_status_t sgx_secret_address(void *block) { return serve(secret_address, block); }
static sgx_status_t sgx_secret_intact(void *block) { return serve(secret_intact, block); }
static sgx_status_t sgx_private_spoil(void *block) { return serve(private_spoil, block); }

const struct {
	size_t count;
	struct ecall ecalls[10];
} g_ecall_table = {
	10,
	{
		{(void*)(uintptr_t)sgx_hot_next, 0, 0},
		{(void*)(uintptr_t)sgx_plain_next, 0, 0},
		{(void*)(uintptr_t)sgx_hot_stack, 0, 0},
		{(void*)(uintptr_t)sgx_hot_relay, 0, 0},
		{(void*)(uintptr_t)sgx_sum_hot, 0, 0},
		{(void*)(uintptr_t)sgx_sum_plain, 0, 0},
		{(void*)(uintptr_t)sgx_read_byte, 0, 0},
		{(void*)(uintptr_t)sgx_secret_address, 0, 0},
		{(void*)(uintptr_t)sgx_secret_intact, 0, 0},
		{(void*)(uintptr_t)sgx_private_spoil, 1, 0},
	}
};

const struct {
	size_t count;
	uint8_t allows[4][10];
} g_dyn_entry_table = {
	4,
	{
		{0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
		{0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
		{0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
		{0, 0, 0, 0, 0, 0, 0, 0, 0, 1},
	}
};

static struct arguments *pack(long value)
{
	struct arguments *block = sgx_ocalloc(sizeof(*block));

	block->value = value;
	return block;
}

static sgx_status_t unpack(sgx_status_t status, const struct arguments *block, long *result)
{
	*result = block->result;
	return status;
}

sgx_status_t hot_twice(long *result, long value)
{
	struct arguments *block = pack(value);
	sgx_status_t status;

	status = sgx_ocall(0, block);
	return unpack(status, block, result);
}

sgx_status_t plain_twice(long *result, long value)
{
	struct arguments *block = pack(value);
	sgx_status_t status;

	status = sgx_ocall(1, block);
	return unpack(status, block, result);
}

sgx_status_t hot_read(long *result, long value)
{
	struct arguments *block = pack(value);
	sgx_status_t status;

	status = sgx_ocall(2, block);
	return unpack(status, block, result);
}

sgx_status_t reenter(long *result, long value)
{
	struct arguments *block = pack(value);
	sgx_status_t status;

	status = sgx_ocall(3, block);
	return unpack(status, block, result);
}
