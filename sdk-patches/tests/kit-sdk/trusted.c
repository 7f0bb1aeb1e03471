#include "enclave.h"
#include "sgx_trts.h"

extern const struct {
	size_t count;
	struct ecall ecalls[];
} g_ecall_table;

static struct visit *visits[64];

int sgx_is_outside_enclave(const void *address, size_t size) { return is_outside(address, size); }
int sgx_is_enclave_crashed(void) { return 0; }

void *sgx_ocalloc(size_t size)
{
	return size <= sizeof(struct arguments) ? &visits[enclave_thread()]->scratch : NULL;
}

sgx_status_t sgx_ocall(unsigned int index, void *arguments)
{
	return ocall(index, &arguments, sizeof(arguments));
}

long enclave_main(unsigned long index, void *argument)
{
	struct visit *visit = argument;

	if (index >= g_ecall_table.count || g_ecall_table.ecalls[index].is_private)
		return SGX_ERROR_INVALID_FUNCTION;
	if (!is_outside(visit, sizeof(*visit)))
		return SGX_ERROR_INVALID_PARAMETER;
	visits[enclave_thread()] = visit;
	return ((sgx_status_t (*)(void *))g_ecall_table.ecalls[index].function)(visit->arguments);
}
