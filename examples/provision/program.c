/* The untrusted program around the holder. It carries messages and files that it cannot read. */
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "host.h"
#include "nestedsgx_keys.h"
#include "protocol.h"
#include "stream.h"

#define SGX_INVALID_CPUSVN 32
#define SGX_INVALID_ISVSVN 64

static struct enclave holder;

static void call(enum holder_function function, void *argument)
{
	long outcome = enclave_call(&holder, 0, function, argument);

	if (outcome == WRONG_KEY)
		errx(1, "wrong key: the data is altered, or is for another enclave or machine");
	if (outcome == SGX_INVALID_CPUSVN)
		errx(1, "SGX_INVALID_CPUSVN: this needs a later platform or firmware");
	if (outcome == SGX_INVALID_ISVSVN)
		errx(1, "SGX_INVALID_ISVSVN: this needs a later version of the enclave");
	if (outcome != DONE)
		errx(1, "the enclave refused the call (%ld)", outcome);
}

/* Never replaces a file: it may be the only copy of another secret. */
static void store(const char *path, const struct sealed *sealed)
{
	FILE *file = fopen(path, "wbx");

	if (!file)
		err(1, "%s", path);
	give(file, sealed, sizeof(*sealed), path);
	if (fsync(fileno(file)) || fclose(file))
		err(1, "%s", path);
}

static FILE *await_server(const char *port)
{
	char *end;
	unsigned long number = strtoul(port, &end, 10);
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(number) };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	FILE *server;

	if (*end || !number || number > 65535)
		errx(2, "%s is not a port: give 1 to 65535", port);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (void *)&address, sizeof(address)) || listen(listener, 1))
		err(1, "port %s", port);
	printf("waiting for the server on port %s\n", port);
	server = fdopen(accept(listener, NULL, NULL), "r+b");
	if (!server)
		err(1, "accept");
	setbuf(server, NULL);
	return server;
}

static void receive(const char *port, const char *path)
{
	FILE *server = await_server(port);
	struct nestedsgx_quote quote = { 0 };
	struct accept accept = { 0 };
	struct greet greet = { 0 };
	struct offer offer;

	take(server, greet.server_key, sizeof(greet.server_key), "the server's key");
	if (ioctl(holder.fd, NESTEDSGX_IOC_QUOTING_TARGET, &greet.quoting_target))
		err(1, "cannot get the quoting target");
	call(HOLDER_GREET, &greet);
	memcpy(quote.report, &greet.report, sizeof(quote.report));
	if (ioctl(holder.fd, NESTEDSGX_IOC_QUOTE, &quote))
		err(1, "cannot get a quote");
	memcpy(offer.enclave_key, greet.enclave_key, sizeof(offer.enclave_key));
	memcpy(offer.quote, quote.quote, sizeof(offer.quote));
	give(server, &offer, sizeof(offer), "the quote");

	take(server, &accept.secret, sizeof(accept.secret), "the server's secret");
	call(HOLDER_ACCEPT, &accept);
	store(path, &accept.sealed);
	give(server, "", 1, "the receipt");
	printf("the secret is sealed in %s\n", path);
}

static void reseal(const char *from, const char *to)
{
	struct reseal reseal;

	take_file(from, &reseal.sealed, sizeof(reseal.sealed));
	call(HOLDER_RESEAL, &reseal);
	store(to, &reseal.sealed);
}

static void sign(const char *path, const char *message)
{
	struct sign sign = { .size = strlen(message) };

	if (sign.size > MAX_MESSAGE)
		errx(2, "a message has at most %d bytes", MAX_MESSAGE);
	memcpy(sign.message, message, sign.size);
	take_file(path, &sign.sealed, sizeof(sign.sealed));
	call(HOLDER_SIGN, &sign);
	for (size_t i = 0; i < sizeof(sign.mac); i++)
		printf("%02x", sign.mac[i]);
	putchar('\n');
}

int main(int argc, char **argv)
{
	const char *name = argc == 5 ? argv[2] : "";
	void (*command)(const char *, const char *) = !strcmp(name, "receive") ? receive :
						      !strcmp(name, "reseal")  ? reseal :
						      !strcmp(name, "sign")    ? sign : NULL;

	if (!command)
		errx(2, "usage: ENCLAVE receive PORT SEALED | ENCLAVE sign SEALED MESSAGE | "
			"ENCLAVE reseal SEALED NEW");
	setlinebuf(stdout);
	enclave_load(&holder, argv[1]);
	command(argv[3], argv[4]);
	return 0;
}
