/* Between the service and its enclave. */
#ifndef PROBE_H
#define PROBE_H

enum {
	/* Returns how often it has been called. */
	PROBE_COUNT,
	/* Adds one to the long at the argument, which is in the process's memory. */
	PROBE_INCREMENT,
	/* Returns 1 if the kernel's clock data at the argument ever has an even sequence count. */
	PROBE_READ_CLOCK,
};

#endif
