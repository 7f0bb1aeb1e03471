/* Uses the enclave's over-read before and after it locks its password. */
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "compartments.h"
#include "host.h"

static struct enclave enclave;

static bool over_read_leaks(const char *when)
{
	struct echo echo = { .length = MESSAGE_BYTES + PASSWORD_BYTES };
	long copied = enclave_call(&enclave, 0, ECHO, &echo);
	const char *beyond = echo.reply + MESSAGE_BYTES;

	printf("%s, the over-read %s \"%s\"\n", when, copied < 0 ? "faults and gives" : "gives", beyond);
	return *beyond;
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: %s COMPARTMENTS.enclave", argv[0]);
	enclave_load(&enclave, argv[1]);

	bool before = over_read_leaks("Without a key");
	long status = enclave_call(&enclave, 0, LOCK, NULL);

	if (status)
		errx(1, "cannot lock the password: %s", strerror(-status));

	bool after = over_read_leaks("With a key");
	bool logged_in = enclave_call(&enclave, 0, LOG_IN, PASSWORD);

	printf("The code that opens the key %s the password\n", logged_in ? "accepts" : "REFUSES");
	return !before || after || !logged_in;
}
