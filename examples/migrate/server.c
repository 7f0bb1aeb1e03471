/*
 * server ENCLAVE PORT [--watch] [--ipv6]: a key-value server that knows nothing of migration.
 *
 * It answers the lines "SET KEY VALUE" and "GET KEY" with the key's old value, and "KEY" and
 * "OLD KEY" with a hash of a sealing key.
 *
 * With --watch, one more thread never leaves the enclave. With --ipv6, it takes both kinds of
 * address.
 */
#include <asm/prctl.h>
#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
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
	if (!strcmp(line, "OLD KEY\n"))
		return enclave_call(&store, thread, STORE_OLD_KEY_HASH, NULL);
	return strcmp(line, "KEY\n") ? -1 : enclave_call(&store, thread, STORE_KEY_HASH, NULL);
}

static void *serve(void *thread)
{
	/* The C library has the FS base. This gives the other one a value to lose. */
	syscall(SYS_arch_prctl, ARCH_SET_GS, thread);
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");
		char line[64];
		void *base;

		if (!client)
			continue;
		while (fgets(line, sizeof(line), client) && strchr(line, '\n')) {
			__asm__ volatile("rdgsbase %0" : "=r"(base));
			dprintf(fileno(client), "%ld\n", base == thread ? answer((uintptr_t)thread, line) : -1);
		}
		fclose(client);
	}
	return NULL;
}

static bool has_option(char **argv, const char *name)
{
	while (*argv && strcmp(*argv, name))
		argv++;
	return *argv;
}

static bool start_listening(int port, bool ipv6)
{
	struct sockaddr_in6 any6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	struct sockaddr_in any4 = { .sin_family = AF_INET, .sin_port = htons(port) };

	listener = socket(ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM, 0);
	return !setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) &&
	       !(ipv6 ? bind(listener, &any6, sizeof(any6)) : bind(listener, &any4, sizeof(any4))) &&
	       !listen(listener, 16);
}

int main(int argc, char **argv)
{
	pthread_t worker;

	if (argc < 3)
		errx(2, "usage: server ENCLAVE PORT [--watch] [--ipv6]");
	signal(SIGPIPE, SIG_IGN);
	enclave_load(&store, argv[1]);
	enclave_call(&store, 0, STORE_CLEAR, NULL);

	if (!start_listening(atoi(argv[2]), has_option(argv, "--ipv6")))
		err(1, "cannot listen on port %s", argv[2]);
	for (uintptr_t thread = 1; thread <= WORKERS; thread++)
		if (pthread_create(&worker, NULL, serve, (void *)thread))
			errx(1, "cannot start a thread");
	if (!has_option(argv, "--watch"))
		return pthread_join(worker, NULL);
	if (nice(19) < 0)
		err(1, "nice");
	enclave_call(&store, 0, STORE_WATCH, NULL);
	errx(1, "a thread's registers and memory disagree");
}
