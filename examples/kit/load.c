/* From a signed image to an enclave that is ready to be entered. */
#include <cpuid.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host.h"

/* x87, SSE, AVX, AVX-512 and PKRU: the state that fits the kit's one-page SSA frames. */
#define KIT_XFRM 0x2e7

static uint64_t widest_xfrm(void)
{
	unsigned int eax, ebx, supported = 0, edx, enabled;

	__get_cpuid_count(0x12, 1, &eax, &ebx, &supported, &edx);
	__asm__("xgetbv" : "=a"(enabled), "=d"(edx) : "c"(0));
	return (supported & enabled & KIT_XFRM) | 3;
}

static bool is_whole(const struct image *image, size_t bytes)
{
	if (bytes < sizeof(*image) || memcmp(image->magic, "SGXKIT01", 8) ||
	    image->segment_count > (bytes - sizeof(*image)) / sizeof(struct segment))
		return false;
	for (size_t i = 0; i < image->segment_count; i++) {
		const struct segment *s = &image->segments[i];

		if (s->file_offset && (s->file_offset > bytes || s->size > bytes - s->file_offset))
			return false;
	}
	return true;
}

int enclave_open(struct enclave *e, const char *path)
{
	struct image *image = MAP_FAILED;
	struct stat file;
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	*e = (struct enclave){ .device = "/dev/sgx_enclave", .fd = -1 };
	if (fd < 0)
		return -1;
	if (!fstat(fd, &file))
		image = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
	close(fd);
	if (image == MAP_FAILED)
		return -1;
	if (!is_whole(image, file.st_size)) {
		munmap(image, file.st_size);
		errno = ENOEXEC;
		return -1;
	}
	e->image = image;
	e->image_bytes = file.st_size;
	e->secs.size = image->size;
	e->secs.ssa_frame_size = 1;
	e->secs.miscselect = image->sigstruct.miscselect;
	e->secs.attributes.flags = image->sigstruct.attributes.flags;
	e->secs.attributes.xfrm = widest_xfrm();
	return 0;
}

/* An enclave's base is a multiple of its size. */
static uint8_t *reserve_aligned(size_t size)
{
	uint8_t *start = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	size_t before = -(uintptr_t)start & (size - 1);

	if (start == MAP_FAILED)
		return NULL;
	if (before)
		munmap(start, before);
	munmap(start + before + size, size - before);
	return start + before;
}

int enclave_create(struct enclave *e)
{
	struct sgx_enclave_create create = { .src = (uintptr_t)&e->secs };

	e->fd = open(e->device, O_RDWR | O_CLOEXEC);
	if (e->fd < 0 || !(e->base = reserve_aligned(e->image->size)))
		return -1;
	e->secs.base = (uintptr_t)e->base;
	return ioctl(e->fd, SGX_IOC_ENCLAVE_CREATE, &create);
}

static int add_segment(struct enclave *e, const struct segment *s, const uint8_t *bytes)
{
	struct sgx_secinfo secinfo = { .flags = s->flags };

	/* The driver may stop early, after a signal for one, and says how far it got. */
	for (size_t done = 0; done < s->size;) {
		struct sgx_enclave_add_pages add = {
			.src = (uintptr_t)bytes + done,
			.offset = s->offset + done,
			.length = s->size - done,
			.secinfo = (uintptr_t)&secinfo,
			.flags = s->measured ? SGX_PAGE_MEASURE : 0,
		};

		if (ioctl(e->fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add) && errno != EINTR)
			return -1;
		done += add.count;
	}
	return 0;
}

int enclave_add_pages(struct enclave *e)
{
	size_t size = e->image->unused;
	uint8_t *zeros = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int status = 0;

	if (zeros == MAP_FAILED)
		return -1;
	for (size_t i = 0; i < e->image->segment_count && !status; i++) {
		const struct segment *s = &e->image->segments[i];

		status = add_segment(e, s, s->file_offset ? (uint8_t *)e->image + s->file_offset : zeros);
	}
	munmap(zeros, size);
	return status;
}

int enclave_init(struct enclave *e)
{
	struct sgx_enclave_init init = { .sigstruct = (uintptr_t)&e->image->sigstruct };

	return ioctl(e->fd, SGX_IOC_ENCLAVE_INIT, &init);
}

int enclave_map(struct enclave *e)
{
	for (size_t i = 0; i < e->image->segment_count; i++) {
		const struct segment *s = &e->image->segments[i];
		/* SECINFO's R, W and X are the same bits as PROT_READ, PROT_WRITE and PROT_EXEC. */
		int protection = s->flags == SGX_TCS ? PROT_READ | PROT_WRITE : s->flags & 7;

		if (mmap(e->base + s->offset, s->size, protection, MAP_SHARED | MAP_FIXED, e->fd, 0) ==
		    MAP_FAILED)
			return -1;
	}
	return 0;
}

void enclave_start(struct enclave *e)
{
	if (enclave_create(e))
		err(1, "cannot create an enclave on %s", e->device);
	if (enclave_add_pages(e))
		err(1, "cannot add the enclave's pages");
	if (enclave_init(e))
		err(1, "cannot initialise the enclave");
	if (enclave_map(e))
		err(1, "cannot map the enclave");
}

void enclave_load(struct enclave *e, const char *path)
{
	if (enclave_open(e, path))
		err(1, "cannot read the enclave image %s", path);
	enclave_start(e);
}

void enclave_destroy(struct enclave *e)
{
	if (e->base)
		munmap(e->base, e->image->size);
	if (e->fd >= 0)
		close(e->fd);
	if (e->image)
		munmap(e->image, e->image_bytes);
	*e = (struct enclave){ .fd = -1 };
}

uint8_t *enclave_tcs(const struct enclave *e, unsigned int thread)
{
	for (size_t i = 0; i < e->image->segment_count; i++)
		if (e->image->segments[i].flags == SGX_TCS && !thread--)
			return e->base + e->image->segments[i].offset;
	errx(1, "the enclave has only %lu threads: sign it with more --threads", e->image->threads);
}
