/* Each workload in an enclave, and in a copy of that enclave's image in ordinary memory. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "host.h"
#include "interface.h"
#include "sample.h"

static const char *const names[] = {
	[NBENCH] = "nbench", [MEMORY] = "memory", [TLS] = "tls_cryptography",
	[HASH_JOIN] = "hash_join", [SQLITE] = "sqlite",
};

static struct enclave enclave;
static uint8_t *copy;
static outside_entry *entry;
static enum compute_ecall workload;
/* By scale. */
static long checksums[11];

static long inside(enum compute_ecall function, long scale)
{
	return enclave_call(&enclave, 0, function, (void *)scale);
}

static long outside(enum compute_ecall function, long scale)
{
	return entry(function, scale, copy + enclave.image->heap, enclave.image->heap_size);
}

static void copy_image(void)
{
	const struct image *image = enclave.image;

	copy = mmap(NULL, image->unused, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(copy != MAP_FAILED);
	for (const struct segment *s = image->segments; s < image->segments + image->segment_count; s++) {
		if (s->file_offset)
			memcpy(copy + s->offset, (const uint8_t *)image + s->file_offset, s->size);
		MUST(!(s->flags & SGX_X) || !mprotect(copy + s->offset, s->size, PROT_READ | PROT_EXEC));
	}
	entry = (outside_entry *)(copy + inside(FIND_OUTSIDE_ENTRY, 0));
}

static void sample(long (*side)(enum compute_ecall, long), long scale)
{
	start();
	long checksum = scale ? side(workload, scale) : 1;

	stop();
	if (!checksum || (checksums[scale] && checksum != checksums[scale]))
		errx(1, "%s failed, or gave another result than before", names[workload]);
	checksums[scale] = checksum;
	operations_were(1);
}

static void sample_inside(long scale) { sample(inside, scale); }
static void sample_outside(long scale) { sample(outside, scale); }

void measure_compute(void)
{
	char subject[64];

	enclave_load(&enclave, "compute.enclave");
	copy_image();
	/* Neither side's first touch of a page is measured. */
	inside(TOUCH_HEAP, 0);
	outside(TOUCH_HEAP, 0);
	for (workload = NBENCH; workload <= SQLITE; workload++) {
		memset(checksums, 0, sizeof(checksums));
		inside(workload, 1);
		outside(workload, 1);
		snprintf(subject, sizeof(subject), "%s.outside", names[workload]);
		measure(subject, 1, sample_outside);
		snprintf(subject, sizeof(subject), "%s.inside", names[workload]);
		measure(subject, 1, sample_inside);
	}
	munmap(copy, enclave.image->unused);
	enclave_destroy(&enclave);
}
