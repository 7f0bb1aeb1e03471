/* XSAVEC: what Intel's SDK needs before it gives an enclave AVX, and so AEX-Notify. */
#include <cpuid.h>

#include "case.h"
#include "host.h"
#include "round_trip.h"

CASE(cpuid_offers_xsavec_and_lets_enclaves_have_avx_and_aex_notify)
{
	unsigned int eax, ebx, ecx, edx;

	__cpuid_count(0xd, 1, eax, ebx, ecx, edx);
	CHECK(eax & bit_XSAVEC);
	__cpuid_count(0x12, 1, eax, ebx, ecx, edx);
	CHECK(eax & SGX_AEXNOTIFY);
	CHECK_EQ(ecx & 7, 7);
}

CASE(a_program_gets_back_what_xsavec_saved)
{
	CHECK_EQ(round_trip(1, 2), 0);
	CHECK_EQ(round_trip(3, 4), 0);
}

CASE(an_enclave_gets_back_what_xsavec_saved)
{
	struct enclave enclave;

	CHECK(!enclave_open(&enclave, beside_program("enclave.enclave")));
	enclave.secs.attributes.xfrm = 7;
	enclave_start(&enclave);
	CHECK_EQ(enclave_call(&enclave, 0, 1, NULL), 0);
	CHECK_EQ(enclave_call(&enclave, 0, 3, NULL), 0);
}
