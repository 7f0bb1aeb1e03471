#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "nestedsgx.h"
#include "sample.h"
#include "subject.h"

#define BLANK_BYTES (64ul << 20)

static void *zeros;

static long answer_ocall(unsigned long function, void *data, size_t size)
{
	(void)function, (void)data, (void)size;
	return 0;
}

void perform(struct enclave *e, enum leaf_ecall function, long count)
{
	long status = enclave_call(e, 0, function, (void *)count);

	if (status)
		errx(1, "ECALL %d failed with %ld", function, status);
}

void load_warm(struct enclave *e, const char *image)
{
	enclave_load(e, image);
	e->ocall = answer_ocall;
	perform(e, DO_OCALLS, 1);
}

struct blank blank_open(void)
{
	struct blank blank = { .fd = open(NESTEDSGX_DEVICE, O_RDWR | O_CLOEXEC) };

	if (!zeros)
		zeros = mmap(NULL, BLANK_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	MUST(blank.fd >= 0 && zeros != MAP_FAILED);
	return blank;
}

void blank_create(struct blank *blank)
{
	static const struct sgx_secs secs = {
		.size = BLANK_BYTES, .base = BLANK_BYTES, .ssa_frame_size = 1,
		.attributes = { SGX_MODE64BIT, 3 },
	};
	struct sgx_enclave_create create = { .src = (uintptr_t)&secs };

	MUST(!ioctl(blank->fd, SGX_IOC_ENCLAVE_CREATE, &create));
}

void blank_add(struct blank *blank, long pages, bool measured)
{
	static const struct sgx_secinfo secinfo = { .flags = SGX_REG | SGX_R | SGX_W };
	struct sgx_enclave_add_pages add = {
		.src = (uintptr_t)zeros,
		.offset = blank->pages * SGX_PAGE,
		.length = pages * SGX_PAGE,
		.secinfo = (uintptr_t)&secinfo,
		.flags = measured ? SGX_PAGE_MEASURE : 0,
	};

	MUST(!pages || (!ioctl(blank->fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add) && add.count == add.length));
	blank->pages += pages;
}
