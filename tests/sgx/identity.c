/* What the machine says that it has, and the attributes that gate keys. */
#include <cpuid.h>

#include "accounts.h"

#define INVALID_ATTRIBUTE 2

struct leaf {
	unsigned int eax, ebx, ecx, edx;
};

static struct leaf cpuid(unsigned int leaf, unsigned int subleaf)
{
	struct leaf r;

	CHECK(__get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx));
	return r;
}

CASE(cpuid_names_the_features_and_the_epc)
{
	struct leaf epc = cpuid(0x12, 2);

	CHECK(cpuid(7, 0).ebx & bit_SGX);
	/* Launch control. Then SGX1, SGX2 and EDECCSSA, and none of ENCLV's leaves. */
	CHECK(cpuid(7, 0).ecx & 1 << 30);
	CHECK_EQ(cpuid(0x12, 0).eax, 1 | 2 | 1 << 11);
	CHECK_EQ(epc.eax & 0xf, 1);
	CHECK_EQ((uint64_t)epc.edx << 32 | (epc.ecx & ~0xfffu), machine_info().epc_pages * SGX_PAGE);
	CHECK_EQ(cpuid(0x12, 3).eax & 0xf, 0);
}

static bool creates(struct sgx_secs secs)
{
	int fd = open("/dev/sgx_enclave", O_RDWR);
	bool created = !ioctl(fd, SGX_IOC_ENCLAVE_CREATE, &(uint64_t){ (uintptr_t)&secs });

	close(fd);
	return created;
}

CASE(ecreate_accepts_exactly_what_cpuid_offers)
{
	const struct sgx_secs plain = { MIB, 0, 8, .attributes = { SGX_MODE64BIT, 7 } };
	struct leaf limits = cpuid(0x12, 0), offer = cpuid(0x12, 1);
	uint64_t flags = (uint64_t)offer.ebx << 32 | offer.eax, xfrm = (uint64_t)offer.edx << 32 | offer.ecx;
	struct sgx_secs secs;

	for (int bit = 0; bit < 64; bit++) {
		uint64_t mask = 1ul << bit;

		printf("bit %d\n", bit);
		secs = plain;
		secs.attributes.flags |= mask;
		CHECK_EQ(creates(secs), !!(flags & mask));
		secs = plain;
		secs.attributes.xfrm = xfrm | mask;
		CHECK_EQ(creates(secs), !!(xfrm & mask));
		secs = plain;
		secs.miscselect = mask;
		CHECK_EQ(creates(secs), bit >= 32 || (limits.ebx & mask));
	}
	secs = plain;
	secs.size = 1ul << (limits.edx >> 8 & 0xff);
	CHECK(!creates(secs));
	secs.size /= 2;
	CHECK(creates(secs));
}

static struct enclave *load_configured(uint8_t config)
{
	struct enclave *e = open_image("kss");

	e->secs.configid[63] = config;
	e->secs.configsvn = 4;
	enclave_start(e);
	return e;
}

CASE(a_report_carries_the_kss_fields)
{
	struct enclave *e = load_configured(9);
	struct sgx_report report;

	run(e, REPORT, &report);
	CHECK_EQ(report.attributes.flags, SGX_INIT | SGX_MODE64BIT | SGX_KSS);
	CHECK_EQ(report.configid[63], 9);
	CHECK_EQ(report.configsvn, 4);
	CHECK_EQ(report.isvfamilyid[0], 11);
	CHECK_EQ(report.isvextprodid[0], 12);
	CHECK_EQ(report.isvprodid, 7);
	CHECK_EQ(report.isvsvn, 3);
}

static uint64_t seal_key(struct enclave *e, uint16_t policy)
{
	struct sgx_key_request request = { .keyname = KEY_SEAL, .keypolicy = policy };
	uint64_t key[2];

	CHECK_EQ(run(e, GET_KEY, &request, key), 0);
	CHECK(key[0]);
	return key[0];
}

CASE(configid_separates_keys_only_when_asked_to)
{
	struct enclave *one = load_configured(1), *other = load_configured(2);
	struct sgx_key_request request = { .keyname = KEY_SEAL, .keypolicy = POLICY_CONFIGID };
	uint8_t key[16];

	CHECK_EQ(seal_key(one, POLICY_MRENCLAVE), seal_key(other, POLICY_MRENCLAVE));
	COMPARE(seal_key(one, POLICY_MRENCLAVE | POLICY_CONFIGID), !=,
		seal_key(other, POLICY_MRENCLAVE | POLICY_CONFIGID));
	CHECK_EQ(probe(load("probe"), GET_KEY, &request, key).exitinfo & 0xff, VECTOR_GP);
}

CASE(the_provisioning_key_needs_the_provisioning_device)
{
	struct sgx_key_request request = { .keyname = KEY_PROVISION };
	struct enclave *e = open_image("probe");
	struct sgx_enclave_provision wrong = { open("/dev/null", O_RDONLY) };
	struct sgx_enclave_provision right = { open("/dev/sgx_provision", O_RDONLY) };
	uint8_t key[16];

	CHECK_EQ(run(load("probe"), GET_KEY, &request, key), INVALID_ATTRIBUTE);

	e->secs.attributes.flags |= SGX_PROVISIONKEY;
	CHECK(!enclave_create(e) && !enclave_add_pages(e));
	CHECK_ERRNO(enclave_init(e), EACCES);
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_PROVISION, &wrong), EINVAL);
	CHECK_ERRNO(ioctl(e->fd, SGX_IOC_ENCLAVE_PROVISION, 8), EFAULT);
	CHECK_ERRNO(enclave_init(e), EACCES);
	CHECK(!ioctl(e->fd, SGX_IOC_ENCLAVE_PROVISION, &right));
	CHECK(!enclave_init(e) && !enclave_map(e));
	CHECK_EQ(run(e, GET_KEY, &request, key), 0);
}
