/*
 * Our two DCAP libraries export every symbol that Intel's do, and the calls that we cannot serve
 * fail with Intel's codes. This needs no enclave, and so runs on the host.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

#include "case.h"

unsigned tdx_qv_verify_quote(const void *quote, uint32_t size, const void *collateral, int64_t at,
			     uint32_t *expired, unsigned *result, void *enclave_report,
			     uint32_t supplemental_size, uint8_t *supplemental);
unsigned tee_get_fmspc_from_quote(const void *quote, uint32_t size, uint8_t *fmspc, uint32_t room);
unsigned tee_verify_quote_qvt(const void *quote, uint32_t size, const void *collateral,
			      void *enclave_report, const void *data, uint32_t *token_size,
			      uint8_t **token);
unsigned tee_authenticate_appraisal_result(const void *token, const void *policies, int *result);
unsigned tee_authenticate_appraisal_result_ex(const void *quote, uint32_t size, const void *token,
					      const void *policies, const void *identity,
					      const void *mapping, int *result, void *enclave_report);
unsigned tee_authenticate_policy_owner(const void *quote, uint32_t size, const void *token,
				       const void *keys, uint32_t key_count, const void *identity,
				       const void *mapping, int *result, void *enclave_report);

static void check_exports(const char *name, const char *const *symbols)
{
	void *library = dlopen(name, RTLD_NOW);

	CHECK(library);
	for (; *symbols; symbols++) {
		puts(*symbols);
		CHECK(dlsym(library, *symbols));
	}
}

/* The names are the global ones of dcap_ql_wrapper.lds and sgx_dcap_quoteverify.lds in DCAP. */
CASE(the_dcap_libraries_export_what_intels_do)
{
	check_exports("libsgx_dcap_ql.so.1", (const char *[]){
		"sgx_qe_set_enclave_load_policy", "sgx_qe_get_target_info", "sgx_qe_get_quote_size",
		"sgx_qe_get_quote", "sgx_qe_cleanup_by_policy", "sgx_ql_set_path",
		"sgx_ql_set_trace_callback", "sgx_trace_logger_callback", "sgx_trace_loglevel", NULL });
	check_exports("libsgx_dcap_quoteverify.so.1", (const char *[]){
		"sgx_qv_verify_quote", "sgx_qv_get_quote_supplemental_data_size",
		"sgx_qv_set_enclave_load_policy", "sgx_qv_get_qve_identity", "sgx_qv_free_qve_identity",
		"sgx_qv_set_path", "tdx_qv_get_quote_supplemental_data_size", "tdx_qv_verify_quote",
		"tee_qv_get_collateral", "tee_qv_free_collateral",
		"tee_get_supplemental_data_version_and_size", "tee_verify_quote",
		"tee_get_fmspc_from_quote", "tee_verify_quote_qvt", "tee_free_verify_quote_qvt",
		"tee_appraise_verification_token", "tee_free_appraisal_token",
		"tee_authenticate_appraisal_result", "tee_authenticate_appraisal_result_ex",
		"tee_authenticate_policy_owner", "sgx_qae_set_enclave_load_policy",
		"sgx_trace_logger_callback", "sgx_trace_loglevel", NULL });
}

CASE(a_call_that_cannot_be_served_fails_in_its_status_and_its_result)
{
	uint8_t quote[1024] = { 0 }, fmspc[6], *token;
	uint32_t expired = 0, size = sizeof(quote);
	unsigned result = 0;
	int authentic[3] = { 0 };

	CHECK_EQ(tdx_qv_verify_quote(quote, size, NULL, 1, &expired, &result, NULL, 0, NULL), 0xe01d);
	CHECK(expired && result == 0xa006);
	CHECK_EQ(tee_get_fmspc_from_quote(quote, size, fmspc, sizeof(fmspc)), 0xe01c);
	CHECK_EQ(tee_verify_quote_qvt(quote, size, NULL, NULL, NULL, &size, &token), 0xe03e);
	CHECK_EQ(tee_authenticate_appraisal_result("", NULL, authentic), 0xe03e);
	CHECK_EQ(tee_authenticate_appraisal_result_ex(quote, size, "", NULL, NULL, NULL, authentic + 1, NULL),
		 0xe03e);
	CHECK_EQ(tee_authenticate_policy_owner(quote, size, "", NULL, 0, NULL, NULL, authentic + 2, NULL),
		 0xe03e);
	CHECK(authentic[0] == 1 && authentic[1] == 1 && authentic[2] == 1);
}
