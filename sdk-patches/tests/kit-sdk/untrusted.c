/* One enclave at a time. As in the SDK, a thread goes back to the TCS that it last used. */
#include <stdatomic.h>

#include "host.h"
#include "sgx_urts.h"

struct ocall_table {
	size_t count;
	sgx_status_t (*functions[])(void *);
};

static struct enclave enclave;
static _Atomic sgx_enclave_id_t live_id;
static atomic_bool busy[64];
static _Thread_local const struct ocall_table *ocalls;

static long dispatch(unsigned long index, void *data, size_t size)
{
	if (index >= ocalls->count || size != sizeof(void *))
		return SGX_ERROR_INVALID_FUNCTION;
	return ocalls->functions[index](*(void **)data);
}

sgx_status_t sgx_create_enclave(const char *path, int debug, void *token, int *updated,
				sgx_enclave_id_t *id, void *attributes)
{
	static sgx_enclave_id_t last_id;

	(void)debug, (void)token, (void)updated, (void)attributes;
	enclave_load(&enclave, path);
	enclave.ocall = dispatch;
	*id = live_id = ++last_id;
	return SGX_SUCCESS;
}

sgx_status_t sgx_destroy_enclave(sgx_enclave_id_t id)
{
	if (!id || !atomic_compare_exchange_strong(&live_id, &id, 0))
		return SGX_ERROR_INVALID_ENCLAVE_ID;
	enclave_destroy(&enclave);
	return SGX_SUCCESS;
}

sgx_status_t sgx_ecall(sgx_enclave_id_t id, int index, const void *table, void *arguments)
{
	static atomic_uint threads;
	static _Thread_local unsigned int number;
	struct visit visit = { .arguments = arguments };

	if (!id || id != live_id)
		return SGX_ERROR_INVALID_ENCLAVE_ID;
	if (!number)
		number = ++threads;
	for (unsigned int i = 0; i < enclave.image->threads; i++) {
		unsigned int tcs = (number + i) % enclave.image->threads;

		if (atomic_exchange(&busy[tcs], 1))
			continue;
		ocalls = table;
		long status = enclave_call(&enclave, tcs, index, &visit);

		busy[tcs] = 0;
		return status;
	}
	return SGX_ERROR_OUT_OF_TCS;
}
