#include <sgx_urts.h>

#include "Keys_u.h"
#include "case.h"

void step_outside(void) {}

CASE(a_closed_key_faults_into_the_sdks_handler)
{
	sgx_enclave_id_t enclave;
	long result;

	CHECK_EQ(sgx_create_enclave(beside_program("pkey.signed.so"), 1, NULL, NULL, &enclave, NULL), 0);
	CHECK(!lock(enclave, &result) && result == 0);
	for (int open = 0; open < 4; open++) {
		CHECK_EQ(peek(enclave, &result, open % 2), 0);
		CHECK_EQ(result, open % 2 ? 42 : -42);
	}
}
