#include "enclave.h"
#include "round_trip.h"

long enclave_main(unsigned long value, void *argument)
{
	(void)argument;
	return round_trip(value, ~value);
}
