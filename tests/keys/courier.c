/*
 * Takes an enclave through a migration's handshake and commit, over standard input and output.
 * It moves the seal keys and no pages, which is all that a restart on the destination needs.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>

#include "../../examples/provision/stream.h"
#include "host.h"
#include "nestedsgx_migration.h"

/* What the peer sent last, or what is to be sent next. */
static uint8_t message[NESTEDSGX_KEYRING_BYTES];
static uint64_t size;

static void send(void)
{
	give(stdout, &size, sizeof(size), "a size");
	give(stdout, message, size, "a message");
}

static void receive(void)
{
	take(stdin, &size, sizeof(size), "a size");
	if (size > sizeof(message))
		errx(1, "a message of %lu bytes", size);
	take(stdin, message, size, "a message");
}

/* The step reads the message, and replaces it. */
static int step(int fd, unsigned long command, uint64_t value)
{
	struct nestedsgx_step request = {
		.input = (uintptr_t)message, .input_bytes = size, .value = value,
		.output = (uintptr_t)message, .output_bytes = sizeof(message),
	};
	int result = ioctl(fd, command, &request);

	if (result < 0)
		err(1, "step %#lx, status %#x", _IOC_NR(command), request.status);
	size = request.output_bytes;
	return result;
}

/* Adds a file to the message. */
static void append(const char *path)
{
	FILE *file = fopen(path, "rb");

	if (!file)
		err(1, "%s", path);
	size += fread(message + size, 1, sizeof(message) - size, file);
}

static int connect_as(int device, unsigned long role, const char *certificates)
{
	int session = step(device, role, 0);

	send();
	receive();
	step(session, NESTEDSGX_IOC_ATTEST, 0);
	append(certificates);
	send();
	receive();
	step(session, NESTEDSGX_IOC_VERIFY, 0);
	return session;
}

static void source(int device, const char *certificates, const char *path)
{
	int session = connect_as(device, NESTEDSGX_IOC_OPEN_SOURCE, certificates);
	struct enclave enclave;

	enclave_load(&enclave, path);
	step(session, NESTEDSGX_IOC_OFFER, enclave.fd);
	send();
	memset(message, 0, size = NESTEDSGX_EARLIER_VERSIONS_BYTES);
	step(session, NESTEDSGX_IOC_BEQUEATH, 0);
	send();
	size = 0;
	step(session, NESTEDSGX_IOC_FREEZE, 0);
	send();
	receive();
	step(session, NESTEDSGX_IOC_COMMIT, 0);
	send();
}

static void destination(int device, const char *certificates, const char *path)
{
	const unsigned long steps[] = { NESTEDSGX_IOC_ADOPT, NESTEDSGX_IOC_INHERIT, NESTEDSGX_IOC_PREPARE };
	int session = connect_as(device, NESTEDSGX_IOC_OPEN_DESTINATION, certificates);
	struct nestedsgx_keyring keyring = { (uintptr_t)message, sizeof(message) };
	FILE *file = fopen(path, "wb");

	for (size_t i = 0; i < sizeof(steps) / sizeof(*steps); i++) {
		receive();
		step(session, steps[i], 0);
	}
	step(session, NESTEDSGX_IOC_READY, 0);
	send();
	receive();
	step(session, NESTEDSGX_IOC_START, 0);
	if (!file || ioctl(device, NESTEDSGX_IOC_STORE_KEYRING, &keyring))
		err(1, "cannot store the keyring");
	give(file, message, keyring.size, path);
}

static void load(int device, const char *path)
{
	append(path);
	if (ioctl(device, NESTEDSGX_IOC_LOAD_KEYRING, &(struct nestedsgx_keyring){ (uintptr_t)message, size }))
		err(1, "cannot load the keyring");
}

int main(int argc, char **argv)
{
	int device = open(NESTEDSGX_DEVICE, O_RDWR);

	if (argc == 4 && !strcmp(argv[1], "source"))
		source(device, argv[2], argv[3]);
	else if (argc == 4 && !strcmp(argv[1], "destination"))
		destination(device, argv[2], argv[3]);
	else if (argc == 3 && !strcmp(argv[1], "load"))
		load(device, argv[2]);
	else
		errx(2, "usage: source CERTS ENCLAVE | destination CERTS KEYRING | load KEYRING");
	return 0;
}
