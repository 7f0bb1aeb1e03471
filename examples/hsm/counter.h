/* Between the counting enclave and its program. */
#ifndef COUNTER_H
#define COUNTER_H

#include "channel.h"
#include "sgx.h"

enum {
	/* Adds one to the count, and gives it. */
	COUNTER_NEXT,
	/* Takes a struct reporting. */
	COUNTER_REPORT,
	/* Fills a struct sealed with the count, and gives that. */
	COUNTER_SEAL,
	/* Gives the count in a struct sealed, or -1 if it does not open. */
	COUNTER_UNSEAL,
};

struct reporting {
	struct sgx_target_info target;
	struct sgx_report report;
};

struct sealed {
	uint8_t cpusvn[16], keyid[32];
	struct box box;
};

#endif
