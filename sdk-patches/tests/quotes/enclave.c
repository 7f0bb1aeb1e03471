/* Reports on itself to whichever target the host names. */
#include "enclave.h"

long enclave_main(unsigned long function, void *argument)
{
	_Alignas(512) struct sgx_target_info target;
	_Alignas(512) struct sgx_report report = { 0 };
	_Alignas(128) uint8_t data[64] = { function };

	if (!copy_in(&target, argument, sizeof(target)))
		return -1;
	enclu(EREPORT, &target, data, &report);
	return copy_out(argument, &report, sizeof(report)) ? 0 : -1;
}
