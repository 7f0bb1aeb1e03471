#ifndef TESTS_VERIFY_H
#define TESTS_VERIFY_H

#include <stdbool.h>
#include <stddef.h>

/* Hex digits for a command line. They last until the next call. */
const char *hex(const void *bytes, size_t size);

/* Whether `nestedsgx verify` accepts simulated evidence. `certificates` may be empty. */
bool verifies(const void *evidence, size_t size, const void *certificates, size_t certificates_size,
	      const char *report_data);

#endif
