/*
 * Loading and calling an enclave, with Linux's /dev/sgx_enclave and vDSO and nothing else.
 * Functions that return an int give 0, or -1 with errno set.
 */
#ifndef KIT_HOST_H
#define KIT_HOST_H

#include <asm/sgx.h>

#include "sgx.h"

/* Pages that are added alike. Its bytes are at `file_offset`, or are zeros if that is 0. */
struct segment {
	uint64_t offset, size, flags, measured, file_offset;
};

/* The start of a file that ../sign wrote. */
struct image {
	char magic[8];
	uint64_t size, heap, heap_size, unused, threads, segment_count;
	struct sgx_sigstruct sigstruct;
	struct segment segments[];
};

/* An exception as the vDSO reports it. `leaf` is EENTER if the entry itself faulted. */
struct fault {
	uint32_t leaf;
	uint16_t vector, error_code;
	uint64_t address;
};

struct enclave {
	/* enclave_open() sets these. They may be changed before the step that reads them. */
	const char *device;
	struct image *image;
	struct sgx_secs secs;
	long (*ocall)(unsigned long function, void *data, size_t size);

	size_t image_bytes;
	int fd;
	uint8_t *base;
};

/* All five steps below. Ends the program with a message if one fails. */
void enclave_load(struct enclave *, const char *path);
/* The four steps after enclave_open(), likewise. */
void enclave_start(struct enclave *);

int enclave_open(struct enclave *, const char *path);
int enclave_create(struct enclave *);
int enclave_add_pages(struct enclave *);
int enclave_init(struct enclave *);
int enclave_map(struct enclave *);
/* Undoes whichever steps were taken. */
void enclave_destroy(struct enclave *);

uint8_t *enclave_tcs(const struct enclave *, unsigned int thread);

/*
 * One ECALL, with its OCALLs and the exceptions that the enclave handles. Fails with EFAULT for
 * any other exception, which `enclave_fault` then describes, and EPROTO if the enclave refuses.
 */
int enclave_try_call(struct enclave *, unsigned int thread, unsigned long function, void *argument,
		     long *result);
extern _Thread_local struct fault enclave_fault;

/* The same, but returns the result, and ends the program with a message if the call fails. */
long enclave_call(struct enclave *, unsigned int thread, unsigned long function, void *argument);

/* The vDSO's function, made safe to call from C: an enclave need not keep R12 to R15. */
int vdso_enter(unsigned long rdi, unsigned long rsi, unsigned long rdx, unsigned int leaf,
	       unsigned long r8, unsigned long r9, struct sgx_enclave_run *);

#endif
