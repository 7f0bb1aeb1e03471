/* An enclave with an over-read in one part, and a password that a protection key keeps from it. */
#include "compartments.h"
#include "enclave.h"
#include "enclave_pkey.h"

static _Alignas(4096) struct {
	char message[MESSAGE_BYTES];
	char password[4096];
} memory = { "hello", PASSWORD };

static long key;
static void *stopped[5];

static long lock(void)
{
	long status = enclave_pkey_enable();

	if (status < 0)
		return status;
	key = enclave_pkey_alloc(ENCLAVE_PKEY_DISABLE_ACCESS);
	if (key < 0)
		return key;
	return enclave_pkey_mprotect(memory.password, sizeof(memory.password), key);
}

static long echo(struct echo *host)
{
	uint64_t length;

	if (!copy_in(&length, &host->length, sizeof(length)))
		return 0;
	if (__builtin_setjmp(stopped))
		return -1;
	/* The deliberate bug: the bound should be the size of the message. */
	if (length > sizeof(host->reply) || !copy_out(host->reply, &memory, length))
		return 0;
	return length;
}

static long log_in(const void *host)
{
	char attempt[PASSWORD_BYTES], difference = 0;

	if (!copy_in(attempt, host, sizeof(attempt)))
		return 0;
	enclave_pkey_set(key, ENCLAVE_PKEY_DISABLE_WRITE);
	for (size_t i = 0; i < sizeof(attempt); i++)
		difference |= attempt[i] ^ memory.password[i];
	enclave_pkey_set(key, ENCLAVE_PKEY_DISABLE_ACCESS);
	return !difference;
}

static void abandon_echo(void)
{
	__builtin_longjmp(stopped, 1);
}

bool enclave_exception(unsigned int vector, struct sgx_frame *frame)
{
	/* The host's own pages can have keys too, so look at the address as well. */
	if (vector != VECTOR_PF || !(frame->errcd & PF_PKEY) ||
	    frame->maddr - (uint64_t)memory.password >= sizeof(memory.password))
		return false;
	frame->rip = (uint64_t)abandon_echo;
	return true;
}

long enclave_main(unsigned long function, void *argument)
{
	switch (function) {
	case LOCK:
		return lock();
	case ECHO:
		return echo(argument);
	case LOG_IN:
		return log_in(argument);
	default:
		return -1;
	}
}
