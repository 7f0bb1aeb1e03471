/* The C API, as a relying party uses it. Built with AddressSanitizer, which also finds leaks. */
#include <nestedsgx_verify.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "case.h"

struct file {
	size_t size;
	char bytes[16384];
};

static struct file quote, expected;

static bool load(struct file *file, const char *folder, const char *name)
{
	char path[4096];
	FILE *stream;

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	stream = fopen(path, "rb");
	if (!stream)
		return false;
	file->size = fread(file->bytes, 1, sizeof(file->bytes) - 1, stream);
	file->bytes[file->size] = 0;
	fclose(stream);
	return true;
}

/* Cases run in the project's folder. */
__attribute__((constructor)) static void load_the_sample(void)
{
	load(&quote, "attest/samples", "quote.bin");
	load(&expected, "attest/samples", "expected.toml");
}

static struct nestedsgx_verifier *verifier_for_the_sample(void)
{
	struct nestedsgx_verifier *verifier = nestedsgx_verifier_new();

	CHECK(quote.size && expected.size);
	CHECK(!nestedsgx_verifier_expect_toml(verifier, expected.bytes));
	return verifier;
}

static void check_refused(const struct nestedsgx_verifier *verifier, const void *evidence,
			  size_t size, const char *cause)
{
	struct nestedsgx_verdict *verdict = nestedsgx_verify(verifier, evidence, size);

	CHECK(!nestedsgx_verdict_verified(verdict));
	CHECK(!strcmp(nestedsgx_verdict_cause(verdict), cause));
	CHECK(strstr(nestedsgx_verdict_text(verdict), "REFUSED"));
	CHECK(!nestedsgx_verdict_report_data(verdict) && !nestedsgx_verdict_enclave(verdict));
	nestedsgx_verdict_free(verdict);
}

CASE(a_verified_quote_gives_its_claims)
{
	struct nestedsgx_verifier *verifier = verifier_for_the_sample();
	struct nestedsgx_verdict *verdict = nestedsgx_verify(verifier, quote.bytes, quote.size);
	static const char data[64] = "what the enclave vouches for";

	nestedsgx_verifier_free(verifier);
	CHECK(nestedsgx_verdict_verified(verdict) && !nestedsgx_verdict_cause(verdict));
	CHECK(!memcmp(nestedsgx_verdict_report_data(verdict), data, sizeof(data)));
	CHECK(!memcmp(nestedsgx_verdict_enclave(verdict), quote.bytes + 48, 384));
	CHECK(strstr(nestedsgx_verdict_json(verdict), "\"verified\":true"));
	nestedsgx_verdict_free(verdict);
}

CASE(a_refusal_gives_its_cause_and_no_claims)
{
	struct nestedsgx_verifier *verifier = verifier_for_the_sample();

	check_refused(verifier, quote.bytes, quote.size - 1, "malformed");
	CHECK(!nestedsgx_verifier_expect(verifier, "report-data", "01"));
	check_refused(verifier, quote.bytes, quote.size, "report_data_mismatch");
	nestedsgx_verifier_set_time(verifier, 0);
	check_refused(verifier, quote.bytes, quote.size, "not_yet_valid");
	nestedsgx_verifier_free(verifier);
}

CASE(a_quote_is_refused_until_its_firmware_is_named)
{
	struct nestedsgx_verifier *verifier = nestedsgx_verifier_new();

	CHECK(!nestedsgx_verifier_expect(verifier, "allow-simulated", "true"));
	check_refused(verifier, quote.bytes, quote.size, "firmware_not_named");
	nestedsgx_verifier_free(verifier);
}

CASE(a_verifier_whose_set_up_failed_refuses_everything)
{
	struct nestedsgx_verifier *verifier = verifier_for_the_sample();
	const char *first = nestedsgx_verifier_expect(verifier, "mrenclav", "00");

	check_refused(verifier, quote.bytes, quote.size, "malformed");
	CHECK(strstr(nestedsgx_verifier_load_certs(verifier, "/no/such/file"), "/no/such/file"));
	CHECK(strstr(nestedsgx_verifier_add_certs(verifier, "junk", 4), "no certificate"));
	CHECK(strstr(first, "is not an expectation"));
	nestedsgx_verifier_free(verifier);
}

CASE(null_is_an_error_and_no_crash)
{
	struct nestedsgx_verifier *verifier = verifier_for_the_sample();

	check_refused(NULL, quote.bytes, quote.size, "malformed");
	check_refused(verifier, NULL, 100, "malformed");
	CHECK(nestedsgx_verifier_expect(NULL, "min-svn", "1"));
	CHECK(nestedsgx_verifier_expect(verifier, "min-svn", NULL));
	CHECK(nestedsgx_verifier_fetch(verifier, "http://127.0.0.1", NULL));
	CHECK(!nestedsgx_verdict_verified(NULL) && nestedsgx_verdict_cause(NULL));
	nestedsgx_verifier_free(verifier);
	nestedsgx_verifier_free(NULL);
	nestedsgx_verdict_free(NULL);
}

CASE(a_real_report_verifies_with_its_vcek)
{
	const char *folder = "../shared/snp-reports";
	static struct file report, vcek;
	struct nestedsgx_verifier *verifier;
	struct nestedsgx_verdict *verdict;

	if (!load(&report, folder, "turin-v5-oak/report.bin"))
		skip("there are no real reports in ../shared/snp-reports");
	CHECK(load(&vcek, folder, "turin-v5-oak/vcek.der"));
	verifier = nestedsgx_verifier_new();
	nestedsgx_verifier_set_time(verifier, 1752858286);
	check_refused(verifier, report.bytes, report.size, "missing_certificate");
	CHECK(!nestedsgx_verifier_add_certs(verifier, vcek.bytes, vcek.size));
	check_refused(verifier, report.bytes, report.size, "tcb_too_old");
	CHECK(!nestedsgx_verifier_expect(verifier, "allow-outdated", "true"));
	verdict = nestedsgx_verify(verifier, report.bytes, report.size);
	CHECK(nestedsgx_verdict_verified(verdict) && !nestedsgx_verdict_enclave(verdict));
	CHECK(!memcmp(nestedsgx_verdict_report_data(verdict), report.bytes + 0x50, 64));
	nestedsgx_verdict_free(verdict);
	nestedsgx_verifier_free(verifier);
}
