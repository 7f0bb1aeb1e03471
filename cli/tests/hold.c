/* Holds one enclave that was called 5 times and one that is only created, while a command runs. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../../examples/secret/vault.h"
#include "host.h"

int main(int argc, char **argv)
{
	struct enclave called = {}, loading = {};

	if (argc != 3)
		errx(2, "usage: %s VAULT.enclave COMMAND", argv[0]);
	enclave_load(&called, argv[1]);
	for (int i = 0; i < 5; i++)
		enclave_call(&called, 0, VAULT_GENERATE, NULL);
	if (enclave_open(&loading, argv[1]) || enclave_create(&loading))
		err(1, "the second enclave");

	printf("{\"pid\": %d, \"size\": %lu, \"mrenclave\": \"", getpid(), called.image->size);
	for (int i = 0; i < 32; i++)
		printf("%02x", called.image->sigstruct.enclavehash[i]);
	puts("\"}");
	fflush(stdout);
	return system(argv[2]) != 0;
}
