/* What the kit gives to code inside an enclave, and what it needs from it. */
#ifndef KIT_ENCLAVE_H
#define KIT_ENCLAVE_H

#include <stdbool.h>

#include "sgx.h"

/* Yours. Every ECALL arrives here. The host chooses both arguments, so trust neither. */
long enclave_main(unsigned long function, void *argument);

/*
 * Yours, if you want it. Runs on the next SSA frame and its own stack, and may change the frame.
 * Returns whether the interrupted code should go on. It may fault once more, but not OCALL.
 */
bool enclave_exception(unsigned int vector, struct sgx_frame *frame);

/*
 * Calls the host, which gets a copy of `data` and may change it: so the bytes that come back are
 * untrusted. Returns the host's result, or -1 for more than 4096 bytes or inside a handler.
 */
long ocall(unsigned long function, void *data, size_t size);

/* Whether the whole range is the host's. Check this before any use of a pointer from there. */
bool is_outside(const void *address, size_t size);

/* Copies that refuse unless the host's side is wholly outside. */
bool copy_in(void *to, const void *host, size_t size);
bool copy_out(void *host, const void *from, size_t size);

uint8_t *enclave_base(void);
size_t enclave_size(void);
/* Unless it was signed with --measure-heap, the host chose what the heap first holds. */
uint8_t *enclave_heap(void);
size_t enclave_heap_size(void);
/* The first page after all that was added. SGX2 can grow the enclave from here to its end. */
uint8_t *enclave_unused(void);
unsigned int enclave_thread(void);
/* The end of one of this thread's SSA frames. */
struct sgx_frame *enclave_frame(unsigned int index);

void *memcpy(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *a, const void *b, size_t size);

#endif
