/*
 * teller ENCLAVE PORT: serves the counting enclave on loopback, one client at a time.
 *
 * It answers the lines "next", "quote FILE", "seal FILE" and "unseal FILE" with a number, which is
 * -1 after a failure.
 */
#include <arpa/inet.h>
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "counter.h"
#include "host.h"
#include "nestedsgx_keys.h"

static struct enclave counter;

static bool save(const char *path, const void *bytes, size_t size)
{
	FILE *file = fopen(path, "w");

	return file && (fwrite(bytes, size, 1, file) == 1) & !fclose(file);
}

static long quote(const char *path)
{
	static struct nestedsgx_quote made;
	struct reporting call;

	if (ioctl(counter.fd, NESTEDSGX_IOC_QUOTING_TARGET, &call.target) ||
	    enclave_call(&counter, 0, COUNTER_REPORT, &call))
		return -1;
	memcpy(made.report, &call.report, sizeof(made.report));
	if (ioctl(counter.fd, NESTEDSGX_IOC_QUOTE, &made))
		return -1;
	return save(path, made.quote, made.size) ? 0 : -1;
}

static long seal(const char *path)
{
	struct sealed sealed;
	long count = enclave_call(&counter, 0, COUNTER_SEAL, &sealed);

	return count >= 0 && save(path, &sealed, sizeof(sealed)) ? count : -1;
}

static long unseal(const char *path)
{
	FILE *file = fopen(path, "r");
	struct sealed sealed;

	if (!file || (fread(&sealed, sizeof(sealed), 1, file) != 1) | fclose(file))
		return -1;
	return enclave_call(&counter, 0, COUNTER_UNSEAL, &sealed);
}

static long answer(char *line)
{
	const char *verb = strtok(line, " \n") ?: "", *path = strtok(NULL, "\n") ?: "";

	if (!strcmp(verb, "quote"))
		return quote(path);
	if (!strcmp(verb, "seal"))
		return seal(path);
	if (!strcmp(verb, "unseal"))
		return unseal(path);
	return strcmp(verb, "next") ? -1 : enclave_call(&counter, 0, COUNTER_NEXT, NULL);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	if (argc != 3)
		errx(2, "usage: teller ENCLAVE PORT");
	signal(SIGPIPE, SIG_IGN);
	enclave_load(&counter, argv[1]);
	address.sin_port = htons(atoi(argv[2]));
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1))
		err(1, "cannot listen on port %s", argv[2]);
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");
		char line[4096];

		if (!client)
			continue;
		while (fgets(line, sizeof(line), client))
			dprintf(fileno(client), "%ld\n", answer(line));
		fclose(client);
	}
}
