/*
 * server ENCLAVE WORKLOAD PORT: fills the enclave, and then serves one connection at a time.
 *
 * WORKLOAD is key-value, btree, hash-join, graph-search or zeros. The lines "COUNT", "STEP NUMBER"
 * and "VERIFY" get the results of workload.h's calls.
 */
#include <err.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"
#include "workload.h"

static struct enclave workload;

static long answer(const char *line)
{
	long number;

	if (sscanf(line, "STEP %ld", &number) == 1)
		return enclave_call(&workload, 0, WORKLOAD_STEP, (void *)number);
	if (!strcmp(line, "COUNT\n"))
		return enclave_call(&workload, 0, WORKLOAD_COUNT, NULL);
	return strcmp(line, "VERIFY\n") ? -1 : enclave_call(&workload, 0, WORKLOAD_VERIFY, NULL);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	char name[WORKLOAD_NAME_BYTES] = { 0 }, line[64];
	int listener;

	if (argc != 4)
		errx(2, "usage: server ENCLAVE WORKLOAD PORT");
	signal(SIGPIPE, SIG_IGN);
	strncpy(name, argv[2], sizeof(name) - 1);
	enclave_load(&workload, argv[1]);
	if (enclave_call(&workload, 0, WORKLOAD_FILL, name))
		errx(2, "there is no workload %s, or the heap is below 64 KiB", argv[2]);

	address.sin_port = htons(atoi(argv[3]));
	listener = socket(AF_INET, SOCK_STREAM, 0);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 16))
		err(1, "cannot listen on port %s", argv[3]);
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");

		if (!client)
			continue;
		while (fgets(line, sizeof(line), client) && strchr(line, '\n'))
			dprintf(fileno(client), "%ld\n", answer(line));
		fclose(client);
	}
}
