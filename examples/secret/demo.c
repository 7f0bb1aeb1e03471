/* Loads the vault, then tries what root can do to read its secret. Fails if anything works. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host.h"
#include "kernel.h"
#include "vault.h"

static struct enclave vault;

static void print_hex(const char *label, const uint8_t *bytes, size_t size)
{
	printf("%-26s", label);
	while (size--)
		printf("%02x", *bytes++);
	putchar('\n');
}

static void try_guess(const char *label, uint8_t *guess)
{
	print_hex(label, guess, SECRET_BYTES);
	if (enclave_call(&vault, 0, VAULT_GUESS, guess) != 0)
		errx(1, "the enclave did not turn that guess down");
	printf("%-26sthe enclave says that this is not the secret\n", "");
}

static void show_identity(void)
{
	struct sgx_report report;

	if (enclave_call(&vault, 0, VAULT_REPORT, &report))
		errx(1, "the enclave gave no report");
	print_hex("MRENCLAVE, as signed:", vault.image->sigstruct.enclavehash, 32);
	print_hex("MRENCLAVE, from EREPORT:", report.mrenclave, 32);
	if (memcmp(report.mrenclave, vault.image->sigstruct.enclavehash, 32))
		errx(1, "the measurements differ");
}

int main(int argc, char **argv)
{
	uint8_t guess[SECRET_BYTES];

	if (argc != 2 && argc != 3)
		errx(2, "usage: %s VAULT.enclave [PEEK.ko]", argv[0]);
	setlinebuf(stdout);
	enclave_load(&vault, argv[1]);
	show_identity();

	uint8_t *secret = (uint8_t *)enclave_call(&vault, 0, VAULT_GENERATE, NULL);

	printf("\nThe enclave drew a secret and keeps it at %p. User %d now tries to read it.\n",
	       (void *)secret, geteuid());

	memcpy(guess, secret, sizeof(guess));
	try_guess("Through the mapping:", guess);

	int memory = open("/proc/self/mem", O_RDONLY);

	if (memory < 0)
		err(1, "/proc/self/mem");
	if (pread(memory, guess, sizeof(guess), (off_t)secret) < 0)
		printf("%-26srefused (%s)\n", "Through /proc/PID/mem:", strerror(errno));
	else
		try_guess("Through /proc/PID/mem:", guess);

	if (enclave_call(&vault, 0, VAULT_GUESS, secret) != -1)
		errx(1, "the enclave took a pointer into itself");
	printf("%-26srefused (the pointer is inside the enclave)\n", "As a guess, by pointer:");
	if (argc == 2)
		return 0;

	printf("%-26sa module reads the EPC, at physical address %#lx\n", "From the kernel:",
	       epc_address());
	let_output_drain();
	touch_from_kernel(argv[2], epc_address(), false);
	errx(1, "the kernel read the EPC");
}
