/* What Debian's hardened build of BearSSL expects of a C library, which an enclave lacks. */
#include "enclave.h"

void __stack_chk_fail(void)
{
	__builtin_trap();
}

void *__memcpy_chk(void *to, const void *from, size_t size, size_t room)
{
	if (size > room)
		__builtin_trap();
	return memcpy(to, from, size);
}

void *__memset_chk(void *to, int byte, size_t size, size_t room)
{
	if (size > room)
		__builtin_trap();
	return memset(to, byte, size);
}
