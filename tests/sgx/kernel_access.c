/* kernel_access MODULE read|write epc|firmware: has the guest's kernel touch that memory. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "../../examples/secret/kernel.h"
#include "../firmware/addresses.h"

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: %s MODULE read|write epc|firmware", argv[0]);

	uint64_t address = strcmp(argv[3], "epc") ? OWN_SECRETS : epc_address();

	printf("address: %#lx\n", address);
	let_output_drain();
	touch_from_kernel(argv[1], address, !strcmp(argv[2], "write"));
	errx(1, "the guest's kernel reached the %s", argv[3]);
}
