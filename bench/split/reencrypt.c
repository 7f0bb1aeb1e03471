/*
 * reencrypt CERTIFICATE KEY REDIS_PORT: the benchmark's baseline, and no part of the product.
 *
 * A sub-host as it would be if pages were protected hop by hop: it ends a TLS connection, and
 * encrypts each page again, under a key of its own, for the Redis server behind it. It undoes both
 * for a read. It prints the port on which it listens.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE = 4096, NONCE = 12, TAG = 16, SEALED = PAGE + NONCE + TAG, LONGEST = 1 << 16 };

static unsigned char key[32];
static struct sockaddr_in redis;
static SSL_CTX *tls;

/* In place. A sealed page is followed by its nonce and its tag. */
static bool transform(EVP_CIPHER_CTX *cipher, unsigned char *page, bool seal)
{
	unsigned char *nonce = page + PAGE, *tag = nonce + NONCE;
	int length;

	return (!seal || RAND_bytes(nonce, NONCE)) &&
	       EVP_CipherInit_ex(cipher, NULL, NULL, NULL, nonce, seal) &&
	       EVP_CipherUpdate(cipher, page, &length, page, PAGE) &&
	       (seal || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, TAG, tag)) &&
	       EVP_CipherFinal_ex(cipher, page, &length) &&
	       (!seal || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, TAG, tag));
}

/* Passes on one RESP2 value. A string is taken for a page by its length. */
static bool relay(BIO *from, BIO *to, EVP_CIPHER_CTX *cipher, bool seal)
{
	unsigned char bytes[LONGEST];
	char line[512];
	int length;

	if (BIO_gets(from, line, sizeof(line)) <= 0)
		return false;
	length = atoi(line + 1);
	if (line[0] != '$' || length < 0) {
		bool ok = BIO_puts(to, line) > 0;

		while (ok && line[0] == '*' && length-- > 0)
			ok = relay(from, to, cipher, seal);
		return ok;
	}
	if (length > LONGEST - 2 || BIO_read(from, bytes, length + 2) != length + 2)
		return false;
	if (length == (seal ? PAGE : SEALED)) {
		if (!transform(cipher, bytes, seal))
			return false;
		length = seal ? SEALED : PAGE;
	}
	return BIO_printf(to, "$%d\r\n", length) > 0 && BIO_write(to, bytes, length) == length &&
	       BIO_puts(to, "\r\n") > 0;
}

static BIO *buffered(BIO *next)
{
	BIO *buffer = BIO_new(BIO_f_buffer());

	BIO_set_buffer_size(buffer, LONGEST);
	return BIO_push(buffer, next);
}

static BIO *without_delay(int socket)
{
	setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	return BIO_new_socket(socket, BIO_CLOSE);
}

static void *serve(void *accepted)
{
	int behind = socket(AF_INET, SOCK_STREAM, 0);
	BIO *client = buffered(BIO_push(BIO_new_ssl(tls, 0), without_delay((intptr_t)accepted)));
	BIO *server = buffered(without_delay(behind));
	EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();

	if (!EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key, NULL, 1) ||
	    connect(behind, (struct sockaddr *)&redis, sizeof(redis)))
		err(1, "cannot reach Redis");
	while (relay(client, server, cipher, true) && BIO_flush(server) > 0 &&
	       relay(server, client, cipher, false) && BIO_flush(client) > 0)
		;
	EVP_CIPHER_CTX_free(cipher);
	BIO_free_all(client);
	BIO_free_all(server);
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	if (argc != 4)
		errx(2, "usage: reencrypt CERTIFICATE KEY REDIS_PORT");
	signal(SIGPIPE, SIG_IGN);
	redis = address;
	redis.sin_port = htons(atoi(argv[3]));
	tls = SSL_CTX_new(TLS_server_method());
	if (!tls || !RAND_bytes(key, sizeof(key)) || !SSL_CTX_use_certificate_chain_file(tls, argv[1]) ||
	    !SSL_CTX_use_PrivateKey_file(tls, argv[2], SSL_FILETYPE_PEM))
		errx(1, "cannot load %s and %s", argv[1], argv[2]);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 16) ||
	    getsockname(listener, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) }))
		err(1, "cannot listen");
	dprintf(STDOUT_FILENO, "%d\n", ntohs(address.sin_port));
	for (pthread_t thread;;) {
		intptr_t accepted = accept(listener, NULL, NULL);

		if (accepted < 0 || pthread_create(&thread, NULL, serve, (void *)accepted))
			err(1, "cannot take a connection");
		pthread_detach(thread);
	}
}
