/* Protection keys inside an enclave. The leaves' numbers come from the header that users get. */
#include "enclave_pkey.h"
#include "subject.h"

#define KEY_FAULT (PF_PKEY | PF_PRESENT | PF_USER)

static struct enclave *e;
static uint8_t *page;

#define leaf(name, ...) ((long)run(e, LEAF, ENCLAVE_PKEY_##name, __VA_ARGS__))

/* Gives the heap's first page, which holds 5, a new key. */
static long tag_page(uint64_t rights)
{
	e = load("probe");
	page = heap_of(e);
	run(e, WRITE, page, 5);
	CHECK_EQ(leaf(ENABLE, 0), 0);

	long key = leaf(ALLOC, rights);

	COMPARE(key, >, 0);
	CHECK_EQ(leaf(MPROTECT, page, SGX_PAGE, key), 0);
	return key;
}

CASE(rights_close_and_open_a_page)
{
	long key = tag_page(0);

	CHECK_EQ(run(e, READ, page), 5);
	CHECK_EQ(leaf(SET, key, ENCLAVE_PKEY_DISABLE_WRITE), 0);
	CHECK_EQ(run(e, READ, page), 5);
	CHECK_EQ(page_fault(probe(e, WRITE, page), page), KEY_FAULT | PF_WRITE);
	CHECK_EQ(leaf(SET, key, ENCLAVE_PKEY_DISABLE_ACCESS), 0);
	CHECK_EQ(page_fault(probe(e, READ, page), page), KEY_FAULT);
	run(e, WRITE, page + SGX_PAGE, 1);
	CHECK_EQ(leaf(SET, key, 0), 0);
	CHECK_EQ(run(e, WRITE, page, 6), 6);
}

CASE(rights_belong_to_a_tcs)
{
	tag_page(0);
	CHECK_EQ(page_fault(ask(e, 1, READ, (struct request){ OPERANDS(page) }), page), KEY_FAULT);
	CHECK_EQ(run(e, READ, page), 5);
}

static uint32_t pkru(void)
{
	uint32_t value;

	__asm__ volatile("rdpkru" : "=a"(value) : "c"(0) : "rdx");
	return value;
}

CASE(the_application_neither_opens_a_key_nor_sees_the_rights)
{
	tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);
	__asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0));
	CHECK_EQ(page_fault(probe(e, READ, page), page), KEY_FAULT);
	CHECK_EQ(pkru(), 0);
}

CASE(a_leaf_cannot_read_or_write_a_closed_page)
{
	tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);

	uint8_t *open = page + SGX_PAGE;

	run(e, LEAF, EREPORT, open, open + 512, open + 1024);
	page_fault(probe(e, LEAF, EREPORT, open, page, open + 1024), page);
	page_fault(probe(e, LEAF, EREPORT, open, open + 512, page), page);
}

CASE(a_key_outlasts_a_new_mapping)
{
	tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);
	CHECK(mmap(page, SGX_PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, e->fd, 0) == page);
	CHECK_EQ(page_fault(probe(e, READ, page), page), KEY_FAULT);
}

CASE(freeing_a_key_untags_its_pages)
{
	long key = tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);

	CHECK_EQ(leaf(FREE, key), 0);
	CHECK_EQ(leaf(FREE, key), -EINVAL);
	CHECK_EQ(leaf(ALLOC, ENCLAVE_PKEY_DISABLE_ACCESS), key);
	CHECK_EQ(run(e, READ, page), 5);
}

CASE(disabling_frees_every_key)
{
	tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);
	CHECK_EQ(leaf(DISABLE, 0), 0);
	CHECK_EQ(run(e, READ, page), 5);
	CHECK_EQ(leaf(ALLOC, 0), -EPERM);
}

CASE(bad_arguments_change_nothing)
{
	long key = tag_page(ENCLAVE_PKEY_DISABLE_ACCESS);
	uint8_t *last = page + e->image->heap_size - SGX_PAGE;

	CHECK_EQ(leaf(ALLOC, 4), -EINVAL);
	CHECK_EQ(leaf(SET, key + 1, 0), -EINVAL);
	CHECK_EQ(leaf(SET, 16, 0), -EINVAL);
	CHECK_EQ(leaf(FREE, 0), -EINVAL);
	CHECK_EQ(leaf(MPROTECT, page + 8, SGX_PAGE, key), -EINVAL);
	CHECK_EQ(leaf(MPROTECT, page, SGX_PAGE, key + 1), -EINVAL);
	COMPARE(leaf(MPROTECT, &key - (uintptr_t)&key % SGX_PAGE / 8, SGX_PAGE, key), <, 0);
	CHECK_EQ(leaf(MPROTECT, enclave_tcs(e, 0), SGX_PAGE, key), -ENOMEM);
	/* A guard page follows the heap. */
	CHECK_EQ(leaf(MPROTECT, last, 2 * SGX_PAGE, key), -ENOMEM);
	run(e, READ, last);
	for (int taken = 1; taken < 15; taken++)
		COMPARE(leaf(ALLOC, 0), >, 0);
	CHECK_EQ(leaf(ALLOC, 0), -ENOSPC);
}

CASE(the_example_stops_an_over_read)
{
	char command[1024];

	snprintf(command, sizeof(command), "%1$s/host.app %1$s/compartments.enclave",
		 beside_program("../../examples/pkey"));
	CHECK_EQ(system(command), 0);
}
