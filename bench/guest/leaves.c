/* The kernel's leaves through Linux's interface: one for each ioctl or fault, and loading in bulk. */
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nestedsgx.h"
#include "sample.h"
#include "subject.h"

static void ecreate(long count)
{
	struct blank blanks[count + 1];

	for (long i = 0; i < count; i++)
		blanks[i] = blank_open();
	start();
	for (long i = 0; i < count; i++)
		blank_create(&blanks[i]);
	stop();
	for (long i = 0; i < count; i++)
		close(blanks[i].fd);
}

static void add(long ioctls, long pages, bool measured)
{
	struct blank blank = blank_open();

	blank_create(&blank);
	start();
	while (ioctls--)
		blank_add(&blank, pages, measured);
	stop();
	close(blank.fd);
}

static void eadd(long count) { add(count, 1, false); }
static void eextend(long count) { add(count, 1, true); }
static void load(long pages) { add(1, pages, true); }

static void einit(long count)
{
	struct enclave enclaves[count + 1];

	for (long i = 0; i < count; i++) {
		struct enclave *e = &enclaves[i];

		MUST(!enclave_open(e, SMALL_IMAGE) && !enclave_create(e) && !enclave_add_pages(e));
		/* Or EINIT would first add the pages that the driver has gathered. */
		MUST(!ioctl(e->fd, NESTEDSGX_IOC_ENCLAVE_INFO, &(struct nestedsgx_enclave_info){ 0 }));
	}
	start();
	for (long i = 0; i < count; i++)
		MUST(!enclave_init(&enclaves[i]));
	stop();
	for (long i = 0; i < count; i++)
		enclave_destroy(&enclaves[i]);
}

/* A touch from outside adds the page, and runs no code in the enclave. */
static void eaug(long count)
{
	struct enclave e;

	enclave_load(&e, SMALL_IMAGE);
	volatile uint8_t *unused = mmap(e.base + e.image->unused, (count + 1) * SGX_PAGE,
					PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, e.fd, 0);

	MUST(unused != MAP_FAILED);
	start();
	for (long i = 0; i < count; i++)
		(void)unused[i * SGX_PAGE];
	stop();
	enclave_destroy(&e);
}

static void emodpr(long count)
{
	struct enclave e;

	load_warm(&e, HEAP_IMAGE);
	start();
	for (long i = 0; i < count; i++) {
		struct sgx_enclave_restrict_permissions page = {
			.offset = e.image->heap + i * SGX_PAGE, .length = SGX_PAGE, .permissions = SGX_R,
		};

		MUST(!ioctl(e.fd, SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS, &page));
	}
	stop();
	enclave_destroy(&e);
}

static void load_and_trim(struct enclave *e, long pages)
{
	load_warm(e, HEAP_IMAGE);
	struct sgx_enclave_modify_types trim = {
		.offset = e->image->heap, .length = (pages + 1) * SGX_PAGE, .page_type = SGX_TRIM >> 8,
	};

	MUST(!ioctl(e->fd, SGX_IOC_ENCLAVE_MODIFY_TYPES, &trim));
}

static void eremove(long count)
{
	struct enclave e;

	load_and_trim(&e, count);
	perform(&e, DO_ACCEPT_TRIMMED, count);
	start();
	for (long i = 0; i < count; i++) {
		struct sgx_enclave_remove_pages page = { e.image->heap + i * SGX_PAGE, SGX_PAGE, 0 };

		MUST(!ioctl(e.fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &page));
	}
	stop();
	enclave_destroy(&e);
}

void measure_leaves(void)
{
	measure("ecreate", 10, ecreate);
	/* The driver gathers such pages, and has added them all at the end of each 2 MiB. */
	measure("eadd", 512, eadd);
	measure("eextend", 512, eextend);
	measure("einit", 4, einit);
	measure("eremove", 100, eremove);
	measure("eaug", 100, eaug);
	measure("emodpr", 100, emodpr);
	measure("load", 1024, load);
}
