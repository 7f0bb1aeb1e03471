/* Between the workloads' enclave and its server. Each call gives -1 if a check fails. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

enum {
	/* Takes a workload's name in WORKLOAD_NAME_BYTES, and fills the whole heap with its data. */
	WORKLOAD_FILL,
	/* Gives the number of the last step. */
	WORKLOAD_COUNT,
	/* Takes the next step's number, runs it and gives it back. A repeat of the last does nothing. */
	WORKLOAD_STEP,
	/* Reads all data, and gives 0 if it is right and holds every step's writes. */
	WORKLOAD_VERIFY,
};

#define WORKLOAD_NAME_BYTES 16

#endif
