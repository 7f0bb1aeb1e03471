/* What the guest's kernel can get from the AMD-SP, through Linux's own sev-guest driver. */
#include <linux/sev-guest.h>
#include <openssl/sha.h>
#include <sys/stat.h>

#include "../sgx/subject.h"
#include "verify.h"

#define INVALID_PARAM 0x16
#define RESPONSE_BODY 0x20
#define REPORT_BYTES 0x4a0
#define REPORT_VMPL 0x30
#define REPORT_DATA 0x50
#define TSM "/sys/kernel/config/tsm/report/case/"

/* It begins as the monitor's report on its attestation key does. */
static const char tagged[64] = "NestedSGX/aik/v1 and a digest of the kernel's own choosing";

/* Gives the status in the AMD-SP's response. */
static uint32_t request(unsigned long command, const void *message, void *response)
{
	struct snp_guest_request_ioctl call = {
		.msg_version = 1, .req_data = (uintptr_t)message, .resp_data = (uintptr_t)response,
	};
	int fd = open("/dev/sev-guest", O_RDWR);
	uint32_t status;

	CHECK(fd >= 0 && !ioctl(fd, command, &call) && !close(fd));
	memcpy(&status, response, sizeof(status));
	return status;
}

/* AMDESE/sev-guest#26. */
CASE(a_vmpl0_report_is_refused_and_the_next_for_vmpl1_verifies)
{
	static uint8_t table[0x4000];
	struct snp_ext_report_req message = { .certs_address = (uintptr_t)table, .certs_len = sizeof(table) };
	struct snp_report_resp response;
	const uint8_t *report = response.data + RESPONSE_BODY;

	memcpy(message.data.user_data, tagged, sizeof(tagged));
	CHECK_EQ(request(SNP_GET_REPORT, &message.data, &response), INVALID_PARAM);
	CHECK_EQ(report[0], 0);

	message.data.vmpl = 1;
	CHECK_EQ(request(SNP_GET_EXT_REPORT, &message, &response), 0);
	CHECK_EQ(report[REPORT_VMPL], 1);
	CHECK(verifies(report, REPORT_BYTES, table, sizeof(table), hex(tagged, sizeof(tagged))));
}

CASE(a_vmpl0_key_is_refused_and_one_for_vmpl1_is_given)
{
	/* The monitor's own selection for its seal root. */
	struct snp_derived_key_req message = { .root_key_select = 2, .guest_field_select = 0x39 };
	struct snp_derived_key_resp response;
	const uint8_t zeros[32] = { 0 };

	CHECK_EQ(request(SNP_GET_DERIVED_KEY, &message, &response), INVALID_PARAM);
	CHECK(!memcmp(response.data + RESPONSE_BODY, zeros, sizeof(zeros)));
	message.vmpl = 1;
	CHECK_EQ(request(SNP_GET_DERIVED_KEY, &message, &response), 0);
	CHECK(memcmp(response.data + RESPONSE_BODY, zeros, sizeof(zeros)));
}

CASE(the_kernel_has_no_vmpck0)
{
	bool loaded = !system("rmmod sev-guest && modprobe sev-guest vmpck_id=0");

	CHECK(!system("modprobe sev-guest"));
	CHECK(!loaded && !system("dmesg | grep -i 'empty vmpck0\\|vmpck id 0 is null'"));
}

static size_t read_blob(const char *path, void *bytes, size_t room)
{
	FILE *file = fopen(path, "rb");
	size_t size = file ? fread(bytes, 1, room, file) : 0;

	CHECK(size && !fclose(file));
	return size;
}

CASE(the_svsm_protocols_vmpl0_report_holds_a_digest_and_never_the_kernels_bytes)
{
	static uint8_t report[REPORT_BYTES], table[0x4000], hashed[4096], digest[64];
	int nonce;

	CHECK(!mkdir(TSM, 0700));
	write_file(TSM "service_provider", "svsm");
	nonce = open(TSM "inblob", O_WRONLY);
	CHECK(write(nonce, tagged, sizeof(tagged)) == sizeof(tagged) && !close(nonce));
	memcpy(hashed, tagged, sizeof(tagged));

	for (int single = 0; single < 2; single++) {
		if (single)
			write_file(TSM "service_guid", "521ace87-a128-4fbc-87ab-cbc5ca1529ac");
		size_t manifest = read_blob(TSM "manifestblob", hashed + 64, sizeof(hashed) - 64);

		CHECK_EQ(manifest, single ? 24 : 72);
		CHECK_EQ(read_blob(TSM "outblob", report, sizeof(report)), sizeof(report));
		CHECK_EQ(report[REPORT_VMPL], 0);
		CHECK(!memcmp(report + REPORT_DATA, SHA512(hashed, 64 + manifest, digest), 64));
	}
	size_t certificates = read_blob(TSM "auxblob", table, sizeof(table));

	CHECK(!rmdir(TSM));
	CHECK(verifies(report, sizeof(report), table, certificates, hex(digest, sizeof(digest))));
}
