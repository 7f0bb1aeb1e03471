/* The secret's owner. It verifies an enclave, and sends the secret so that only that one can read it. */
#include <netdb.h>
#include <string.h>
#include <sys/random.h>

#include "nestedsgx_verify.h"
#include "protocol.h"
#include "stream.h"

/* Each argument is NAME=VALUE, for the option --NAME of `nestedsgx verify`. */
static struct nestedsgx_verifier *expecting(char **arguments)
{
	struct nestedsgx_verifier *verifier = nestedsgx_verifier_new();
	bool names_enclave = false;

	for (; *arguments; arguments++) {
		char *value = *arguments, *name = strsep(&value, "=");
		const char *error = !value		    ? "give NAME=VALUE" :
				    !strcmp(name, "certs") ? nestedsgx_verifier_load_certs(verifier, value) :
							      nestedsgx_verifier_expect(verifier, name, value);

		if (error)
			errx(2, "%s: %s", name, error);
		names_enclave |= !strcmp(name, "mrenclave") || !strcmp(name, "mrsigner");
	}
	if (!names_enclave)
		errx(2, "give mrenclave= or mrsigner=, or any enclave would get the secret");
	return verifier;
}

static FILE *connect_to(const char *host, const char *port)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM }, *found;
	int error = getaddrinfo(host, port, &hints, &found), fd;
	FILE *program;

	if (error)
		errx(1, "%s: %s", host, gai_strerror(error));
	fd = socket(found->ai_family, SOCK_STREAM, 0);
	if (fd < 0 || connect(fd, found->ai_addr, found->ai_addrlen) || !(program = fdopen(fd, "r+b")))
		err(1, "%s port %s", host, port);
	freeaddrinfo(found);
	setbuf(program, NULL);
	return program;
}

int main(int argc, char **argv)
{
	uint8_t secret[SECRET_BYTES], private_key[32], public_key[PUBLIC_KEY_BYTES], receipt;
	struct nestedsgx_verifier *verifier;
	struct nestedsgx_verdict *verdict;
	struct channel channel;
	char binding[2 * sizeof(channel.binding) + 1];
	struct offer offer;
	struct box box;
	FILE *program;

	if (argc < 4)
		errx(2, "usage: ADDRESS PORT SECRET_FILE NAME=VALUE...");
	verifier = expecting(argv + 4);
	take_file(argv[3], secret, sizeof(secret));
	if (getrandom(private_key, sizeof(private_key), 0) != sizeof(private_key))
		err(1, "getrandom");
	public_key_of(private_key, public_key);

	program = connect_to(argv[1], argv[2]);
	give(program, public_key, sizeof(public_key), "our key");
	take(program, &offer, sizeof(offer), "the quote");

	/* The quote must be for this channel. Our key is new, so that also shows that the quote is. */
	if (!agree(&channel, SERVER, private_key, public_key, offer.enclave_key))
		errx(1, "the enclave's key is not valid");
	for (size_t i = 0; i < sizeof(channel.binding); i++)
		sprintf(binding + 2 * i, "%02x", channel.binding[i]);
	nestedsgx_verifier_expect(verifier, "report-data", binding);
	verdict = nestedsgx_verify(verifier, offer.quote, sizeof(offer.quote));
	puts(nestedsgx_verdict_text(verdict));
	if (!nestedsgx_verdict_enclave(verdict))
		errx(1, "that is no verified quote, so the secret stays here");

	close_box(&box, channel.key, secret);
	give(program, &box, sizeof(box), "the secret");
	take(program, &receipt, 1, "the receipt");
	puts("the secret is delivered");
	return 0;
}
