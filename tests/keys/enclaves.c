/* Local attestation, quotes and the policy. The guest is launched with 2.policy of $POLICIES. */
#include <openssl/evp.h>

#include "../sgx/subject.h"
#include "nestedsgx_keys.h"
#include "verify.h"

#define REPORT_BODY_BYTES offsetof(struct sgx_report, keyid)

static const uint8_t data[64] = "what the enclave vouches for";

static struct sgx_report report_for(struct enclave *e, const void *target)
{
	uint8_t *heap = heap_of(e);
	struct sgx_report report;

	run(e, COPY, heap, target, sizeof(struct sgx_target_info));
	run(e, COPY, heap + 512, data, sizeof(data));
	run(e, LEAF, EREPORT, heap, heap + 512, heap + 1024);
	run(e, COPY, &report, heap + 1024, sizeof(report));
	return report;
}

static struct sgx_target_info as_target(struct enclave *e)
{
	struct sgx_target_info target = { 0 };
	struct sgx_report self;

	run(e, REPORT, &self);
	memcpy(target.measurement, self.mrenclave, sizeof(target.measurement));
	target.attributes = self.attributes;
	target.miscselect = self.miscselect;
	return target;
}

/* With the enclave's report key, and OpenSSL's CMAC. */
static bool accepts(struct enclave *e, const struct sgx_report *report)
{
	struct sgx_key_request request = { .keyname = KEY_REPORT };
	uint8_t key[16], mac[16];

	memcpy(request.keyid, report->keyid, sizeof(request.keyid));
	CHECK_EQ(run(e, GET_KEY, &request, key), 0);
	CHECK(EVP_Q_mac(NULL, "CMAC", NULL, "AES-128-CBC", NULL, key, sizeof(key),
			(const uint8_t *)report, REPORT_BODY_BYTES, mac, sizeof(mac), NULL));
	return !memcmp(mac, report->mac, sizeof(mac));
}

CASE(two_enclaves_attest_to_each_other)
{
	struct enclave *pair[] = { load("probe"), load("peer") };

	for (int i = 0; i < 2; i++) {
		struct enclave *sender = pair[i], *receiver = pair[!i];
		struct sgx_target_info target = as_target(receiver);
		struct sgx_report report = report_for(sender, &target);

		CHECK(!memcmp(report.mrenclave, sender->image->sigstruct.enclavehash, 32));
		CHECK(!memcmp(report.reportdata, data, sizeof(data)));
		CHECK(accepts(receiver, &report));
		CHECK(!accepts(sender, &report));
		report.isvsvn++;
		CHECK(!accepts(receiver, &report));
	}
}

static struct sgx_report report_to_quote(struct enclave *e)
{
	struct nestedsgx_quoting_target target;

	CHECK(!ioctl(e->fd, NESTEDSGX_IOC_QUOTING_TARGET, &target));
	return report_for(e, &target);
}

static struct nestedsgx_quote quote;

static int get_quote(int fd, struct sgx_report report)
{
	memcpy(quote.report, &report, sizeof(report));
	return ioctl(fd, NESTEDSGX_IOC_QUOTE, &quote);
}

CASE(a_quote_verifies_with_the_enclaves_data_and_no_other)
{
	struct enclave *e = load("peer");
	struct sgx_report report = report_to_quote(e);
	struct nestedsgx_cpusvn cpusvn;

	CHECK(!get_quote(e->fd, report));
	CHECK(!memcmp(quote.quote + 48, &report, REPORT_BODY_BYTES));
	CHECK(verifies(quote.quote, quote.size, "", 0, hex(data, sizeof(data))));
	CHECK(!verifies(quote.quote, quote.size, "", 0, "01"));
	CHECK(!ioctl(e->fd, NESTEDSGX_IOC_CPUSVN, &cpusvn));
	CHECK(!memcmp(cpusvn.in_force, report.cpusvn, 16) && !memcmp(cpusvn.latest, report.cpusvn, 16));
}

CASE(no_quote_for_a_report_that_no_enclave_made_for_it)
{
	struct enclave *e = load("peer");
	struct sgx_target_info itself = as_target(e);
	struct sgx_report genuine = report_to_quote(e);

	CHECK_ERRNO(get_quote(e->fd, (struct sgx_report){ 0 }), EBADMSG);
	CHECK_ERRNO(get_quote(e->fd, report_for(e, &itself)), EBADMSG);
	for (size_t i = 0; i < sizeof(genuine); i++) {
		struct sgx_report forged = genuine;

		((uint8_t *)&forged)[i] ^= 1;
		CHECK_ERRNO(get_quote(e->fd, forged), EBADMSG);
	}
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_QUOTE, 8), EFAULT);
	CHECK(!get_quote(e->fd, genuine));
}

static struct nestedsgx_policy *policy(const char *name)
{
	struct nestedsgx_policy *policy = calloc(1, sizeof(*policy));
	char *path;
	FILE *file;

	CHECK(getenv("POLICIES") && asprintf(&path, "%s/%s.policy", getenv("POLICIES"), name) > 0);
	file = fopen(path, "rb");
	CHECK(policy && file);
	policy->size = fread(policy->policy, 1, sizeof(policy->policy), file);
	return policy;
}

static void check_in_force(struct enclave *e, const char *name)
{
	struct nestedsgx_policy found, *wanted = policy(name);

	CHECK(!ioctl(e->fd, NESTEDSGX_IOC_READ_POLICY, &found));
	CHECK(!memcmp(&found, wanted, sizeof(found)));
	CHECK(!get_quote(e->fd, report_to_quote(e)));
	CHECK(memmem(quote.quote, quote.size, wanted->policy, wanted->size));
}

CASE(only_a_later_policy_of_the_owner_is_taken_and_it_changes_no_key)
{
	struct nestedsgx_policy *later = policy("3"), forged = *later, cut = *later;
	struct sgx_key_request request = { .keyname = KEY_SEAL, .keypolicy = POLICY_MRSIGNER };
	struct enclave *e = load("peer");
	uint8_t before[16], after[16];

	CHECK_EQ(run(e, GET_KEY, &request, before), 0);
	forged.policy[16]++;
	cut.size--;
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, policy("1")), ESTALE);
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, policy("other")), EACCES);
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, &forged), EKEYREJECTED);
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, &cut), ENOEXEC);
	cut.size = -1;
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, &cut), EINVAL);
	CHECK(!seteuid(65534));
	CHECK_ERRNO(ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, later), EPERM);
	CHECK(!seteuid(0));
	check_in_force(e, "2");

	CHECK(!ioctl(e->fd, NESTEDSGX_IOC_LOAD_POLICY, later));
	check_in_force(e, "3");
	CHECK_EQ(run(e, GET_KEY, &request, after), 0);
	CHECK(!memcmp(before, after, sizeof(after)));
}
