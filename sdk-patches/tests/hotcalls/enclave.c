#include "Calls_t.h"

#define SECRET_WORDS 1024
#define SECRET_WORD 0x5ec2e75ec2e75ec2

/* Big enough to hold a queue, and aligned like one. */
static volatile long secret[SECRET_WORDS] __attribute__((aligned(4096)));

long hot_next(long value) { return value + 1; }
long plain_next(long value) { return value + 1; }

/* Tells the TCSs apart. */
long hot_stack(long unused)
{
	(void)unused;
	return (long)__builtin_frame_address(0);
}

long hot_relay(long value)
{
	long result;

	return hot_twice(&result, value) == SGX_SUCCESS ? result : -1;
}

static long sum(sgx_status_t (*twice)(long *, long), long count)
{
	unsigned long total = 0;

	for (long i = 0, result; i < count; i++) {
		if (twice(&result, i) != SGX_SUCCESS)
			return -1;
		total += (unsigned long)result;
	}
	return (long)total;
}

long sum_hot(long count) { return sum(hot_twice, count); }
long sum_plain(long count) { return sum(plain_twice, count); }

long read_byte(long fd)
{
	long result;

	return hot_read(&result, fd) == SGX_SUCCESS ? result : -1;
}

long secret_address(long unused)
{
	(void)unused;
	for (int i = 0; i < SECRET_WORDS; i++)
		secret[i] = SECRET_WORD;
	return (long)secret;
}

long secret_intact(long unused)
{
	(void)unused;
	for (int i = 0; i < SECRET_WORDS; i++)
		if (secret[i] != SECRET_WORD)
			return 0;
	return 1;
}

long private_spoil(long unused)
{
	(void)unused;
	return secret[0] = 0;
}
