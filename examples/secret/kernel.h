/* Root's last resort: a kernel module, peek/peek.c, that goes to physical memory. */
#ifndef SECRET_KERNEL_H
#define SECRET_KERNEL_H

#include <cpuid.h>
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline uint64_t epc_address(void)
{
	unsigned int low, high, ecx, edx;

	__cpuid_count(0x12, 2, low, high, ecx, edx);
	return (uint64_t)(high & 0xfffff) << 32 | (low & ~0xfffu);
}

/* Output that is still in the guest when the VM ends is lost. */
static inline void let_output_drain(void)
{
	fflush(stdout);
	sleep(1);
}

static inline void touch_from_kernel(const char *module, uint64_t address, bool write)
{
	int fd = open(module, O_RDONLY);
	char options[64];

	snprintf(options, sizeof(options), "address=%#lx write=%d", address, write);
	if (fd < 0 || syscall(SYS_finit_module, fd, options, 0))
		err(1, "%s", module);
	close(fd);
}

#endif
