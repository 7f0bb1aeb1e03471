/* Empty calls through the vDSO, and the leaves that an enclave runs itself. */
#include "sample.h"
#include "subject.h"

static struct enclave enclave;
static enum leaf_ecall repeated;

static void ecalls(long count)
{
	start();
	while (count--)
		enclave_call(&enclave, 0, DO_NOTHING, NULL);
	stop();
}

static void repeat_inside(long count)
{
	perform(&enclave, repeated, 1);
	start();
	perform(&enclave, repeated, count);
	stop();
}

static void measure_inside(const char *subject, enum leaf_ecall function)
{
	repeated = function;
	measure(subject, 100, repeat_inside);
}

void measure_calls(void)
{
	load_warm(&enclave, SMALL_IMAGE);
	measure("ecall", 100, ecalls);
	measure_inside("ocall", DO_OCALLS);
	measure_inside("egetkey", DO_EGETKEY);
	measure_inside("ereport", DO_EREPORT);
	enclave_destroy(&enclave);
}
