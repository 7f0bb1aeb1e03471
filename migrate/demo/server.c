/*
 * server ENCLAVE PORT [--watch]: a key-value server that knows nothing of migration.
 *
 * It answers the lines "SET KEY VALUE" and "GET KEY" with the key's old value, and "KEY" with a
 * hash of the sealing key. With --watch, one more thread never leaves the enclave.
 */
#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"
#include "store.h"

#define WORKERS 3

static struct enclave store;
static int listener;

static long answer(unsigned int thread, const char *line)
{
	struct pair pair = { 0 };

	if (sscanf(line, "SET %" SCNu64 " %" SCNu64, &pair.key, &pair.value) == 2)
		return enclave_call(&store, thread, STORE_SET, &pair);
	if (sscanf(line, "GET %" SCNu64, &pair.key) == 1)
		return enclave_call(&store, thread, STORE_GET, &pair);
	return strcmp(line, "KEY\n") ? -1 : enclave_call(&store, thread, STORE_KEY_HASH, NULL);
}

static void *serve(void *thread)
{
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");
		char line[64];

		if (!client)
			continue;
		while (fgets(line, sizeof(line), client) && strchr(line, '\n'))
			dprintf(fileno(client), "%ld\n", answer((uintptr_t)thread, line));
		fclose(client);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	pthread_t worker;

	if (argc < 3)
		errx(2, "usage: server ENCLAVE PORT [--watch]");
	signal(SIGPIPE, SIG_IGN);
	enclave_load(&store, argv[1]);
	enclave_call(&store, 0, STORE_CLEAR, NULL);

	address.sin_port = htons(atoi(argv[2]));
	listener = socket(AF_INET, SOCK_STREAM, 0);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 16))
		err(1, "cannot listen on port %s", argv[2]);
	for (uintptr_t thread = 1; thread <= WORKERS; thread++)
		if (pthread_create(&worker, NULL, serve, (void *)thread))
			errx(1, "cannot start a thread");
	if (argc == 3)
		return pthread_join(worker, NULL);
	if (nice(19) < 0)
		err(1, "nice");
	enclave_call(&store, 0, STORE_WATCH, NULL);
	errx(1, "a thread's registers and memory disagree");
}
