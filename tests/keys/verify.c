#include "verify.h"
#include "../sgx/subject.h"

const char *hex(const void *bytes, size_t size)
{
	static char digits[2 * 64 + 1];

	COMPARE(size, <=, 64);
	for (size_t i = 0; i < size; i++)
		sprintf(digits + 2 * i, "%02x", ((const uint8_t *)bytes)[i]);
	return digits;
}

static void save(const char *path, const void *bytes, size_t size)
{
	FILE *file = fopen(path, "wb");

	CHECK(file && fwrite(bytes, 1, size, file) == size && !fclose(file));
}

bool verifies(const void *evidence, size_t size, const void *certificates, size_t certificates_size,
	      const char *report_data)
{
	int status;

	save("/run/evidence", evidence, size);
	save("/run/certificates", certificates, certificates_size);
	CHECK(!setenv("REPORT_DATA", report_data, 1));
	CHECK(getenv("OWNER"));
	CHECK(!setenv("CERTS", certificates_size ? "--certs /run/certificates" : "", 1));
	status = system("nestedsgx verify /run/evidence $CERTS --allow-simulated "
			"--owner $OWNER --report-data $REPORT_DATA");
	CHECK(WIFEXITED(status) && WEXITSTATUS(status) <= 1);
	return !status;
}
