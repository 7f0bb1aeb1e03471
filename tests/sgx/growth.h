/* The host's half of SGX2. */
#ifndef TESTS_GROWTH_H
#define TESTS_GROWTH_H

#include "subject.h"

/* Maps pages that the enclave does not have yet. */
static inline uint8_t *map_unused(struct enclave *e, size_t size, int protection)
{
	uint8_t *start = e->base + e->image->unused;

	CHECK(mmap(start, size, protection, MAP_SHARED | MAP_FIXED, e->fd, 0) == start);
	return start;
}

/* These act on one page, and return as ioctl() does. */
static inline int restrict_page(struct enclave *e, uint8_t *page, uint64_t permissions)
{
	struct sgx_enclave_restrict_permissions p = { page - e->base, SGX_PAGE, permissions, 0, 0 };

	return ioctl(e->fd, SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS, &p);
}

static inline int retype_page(struct enclave *e, uint8_t *page, uint64_t type)
{
	struct sgx_enclave_modify_types p = { page - e->base, SGX_PAGE, type >> 8, 0, 0 };

	return ioctl(e->fd, SGX_IOC_ENCLAVE_MODIFY_TYPES, &p);
}

static inline int remove_page(struct enclave *e, uint8_t *page)
{
	struct sgx_enclave_remove_pages p = { page - e->base, SGX_PAGE, 0 };

	return ioctl(e->fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &p);
}

#define NEW_PAGE (SGX_REG | SGX_R | SGX_W | SGX_PENDING)
#define accept_page(e, page, flags) run(e, PAGE_LEAF, EACCEPT, page, flags)

#endif
