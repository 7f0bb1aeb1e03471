/* kernel_access MODULE read|write epc|firmware: has the guest's kernel touch that memory. */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "../../examples/secret/kernel.h"

/* Where the launch put svsm.bin. */
#define FIRMWARE (8 << 20)

static uint64_t own_page(void)
{
	static _Alignas(4096) uint8_t page[4096];
	uint64_t entry;

	if (mlock(page, sizeof(page)) ||
	    pread(open("/proc/self/pagemap", O_RDONLY), &entry, 8, (uintptr_t)page / 4096 * 8) != 8)
		err(1, "cannot find a page of our own");
	return entry << 12;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: %s MODULE read|write epc|firmware", argv[0]);

	bool write = !strcmp(argv[2], "write");

	touch_from_kernel(argv[1], own_page(), write);
	puts("own memory: done");
	let_output_drain();
	touch_from_kernel(argv[1], strcmp(argv[3], "epc") ? FIRMWARE : epc_address(), write);
	errx(1, "the guest's kernel reached the %s", argv[3]);
}
