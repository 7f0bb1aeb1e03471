/* The service's enclave. */
#include "probe.h"
#include "enclave.h"

long enclave_main(unsigned long function, void *argument)
{
	static long count;

	switch (function) {
	case PROBE_COUNT:
		return ++count;
	case PROBE_INCREMENT:
		return ++*(volatile long *)argument;
	case PROBE_READ_CLOCK:
		for (long tries = 0; tries < 10000000; tries++)
			if (!(*(volatile unsigned int *)argument & 1))
				return 1;
		return 0;
	default:
		return -1;
	}
}
