/*
 * family ENCLAVE PORT: a parent with two enclaves, and a child with a third, at the same address as
 * the first. The second has no descriptor, and lies below all other code, as Gramine's does. Each
 * counts the lines that clients send, from a different start. The answer is the count, or -1 if
 * they disagree.
 */
#include <err.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../../examples/migrate/store.h"
#include "host.h"

static void load_low(struct enclave *e, const char *path)
{
	if (enclave_open(e, path))
		err(1, "cannot read %s", path);
	e->secs.base = e->secs.size;
	e->base = (uint8_t *)e->secs.base;
	e->fd = open(e->device, O_RDWR);
	if (2 * e->secs.size > (uintptr_t)load_low ||
	    ioctl(e->fd, SGX_IOC_ENCLAVE_CREATE, &(struct sgx_enclave_create){ (uintptr_t)&e->secs }) ||
	    enclave_add_pages(e) || enclave_init(e) || enclave_map(e))
		err(1, "cannot load an enclave below the program");
}

static void start(struct enclave *enclave, long first)
{
	enclave_call(enclave, 0, STORE_CLEAR, NULL);
	enclave_call(enclave, 0, STORE_SET, &(struct pair){ 1, first });
}

static long count(struct enclave *enclave, long first)
{
	struct pair pair = { .key = 1 };

	pair.value = enclave_call(enclave, 0, STORE_GET, &pair) + 1;
	enclave_call(enclave, 0, STORE_SET, &pair);
	return pair.value - first;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int down[2], up[2], listener;
	struct enclave one, two;
	char line[64];
	long theirs;

	if (argc != 3 || pipe(down) || pipe(up))
		errx(2, "usage: family ENCLAVE PORT");
	if (!fork()) {
		enclave_load(&one, argv[1]);
		start(&one, 3000);
		do
			theirs = count(&one, 3000);
		while (write(up[1], &theirs, sizeof(theirs)) > 0 && read(down[0], line, 1) > 0);
		return 1;
	}
	enclave_load(&one, argv[1]);
	start(&one, 1000);
	load_low(&two, argv[1]);
	start(&two, 2000);
	close(two.fd);

	address.sin_port = htons(atoi(argv[2]));
	listener = socket(AF_INET, SOCK_STREAM, 0);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1))
		err(1, "cannot listen");
	for (;;) {
		int client = accept(listener, NULL, NULL);

		if (read(client, line, sizeof(line)) > 0) {
			long first = count(&one, 1000), second = count(&two, 2000);

			if (read(up[0], &theirs, sizeof(theirs)) <= 0 || write(down[1], line, 1) <= 0)
				err(1, "the child is gone");
			dprintf(client, "%ld\n", first == second && first == theirs ? first : -1);
		}
		close(client);
	}
}
