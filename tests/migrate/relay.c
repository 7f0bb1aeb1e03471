/*
 * relay ADDRESS FOLDER [KIND]: stands on port 7448 between a source and the agent at ADDRESS:7447,
 * and so sees what the two agents see. It uses this machine's TLS files, and these in FOLDER:
 *
 *   requests.N, answers.N   get the frames of connection N, which counts from 0.
 *   held.N                  gets the body of the Nth request of that KIND, which then waits for a
 *                           byte on stdin. After an "a", it and all later ones pass unchanged.
 *   changed.N               is passed on as that body after any other byte.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define MAX_PART (4 << 20)

/* As on the wire. */
static struct {
	uint32_t head_bytes, body_bytes;
	char parts[2 * MAX_PART];
} frame;

/* What the processes of all connections share. One request is held at a time. */
static struct {
	sem_t turn;
	const char *kind;
	int count;
} *holding;

static bool receive(SSL *from, void *to, size_t size)
{
	for (size_t done = 0, got; done < size; done += got)
		if (!SSL_read_ex(from, (char *)to + done, size - done, &got))
			return false;
	return true;
}

static size_t parts_bytes(void)
{
	CHECK(ntohl(frame.head_bytes) <= MAX_PART && ntohl(frame.body_bytes) <= MAX_PART);
	return ntohl(frame.head_bytes) + ntohl(frame.body_bytes);
}

static bool take(SSL *from)
{
	return receive(from, &frame, 8) && receive(from, frame.parts, parts_bytes());
}

static bool pass(SSL *to, FILE *record)
{
	CHECK(fwrite(&frame, 8 + parts_bytes(), 1, record) == 1 && !fflush(record));
	return SSL_write(to, &frame, 8 + parts_bytes()) > 0;
}

static FILE *open_numbered(const char *name, int number, const char *mode)
{
	char path[32];
	FILE *file;

	snprintf(path, sizeof(path), "%s.%d", name, number);
	CHECK((file = fopen(path, mode)));
	return file;
}

static bool is_of_kind(const char *wanted)
{
	const char *kind = frame.parts + strspn(frame.parts, "{\"");

	return wanted && !strncmp(kind, wanted, strlen(wanted)) && kind[strlen(wanted)] == '"';
}

static void hold(int number)
{
	char *body = frame.parts + ntohl(frame.head_bytes), order;
	FILE *file = open_numbered("held", number, "w");

	fwrite(body, 1, ntohl(frame.body_bytes), file);
	CHECK(!fclose(file));
	dprintf(STDOUT_FILENO, "held %d.\n", number);
	CHECK(read(STDIN_FILENO, &order, 1) == 1);
	if (order == 'a') {
		holding->kind = NULL;
		return;
	}
	file = open_numbered("changed", number, "r");
	frame.body_bytes = htonl(fread(body, 1, MAX_PART, file));
	fclose(file);
}

static void hold_if_wanted(void)
{
	if (!is_of_kind(holding->kind))
		return;
	CHECK(!sem_wait(&holding->turn));
	if (holding->kind)
		hold(holding->count++);
	CHECK(!sem_post(&holding->turn));
}

static SSL *secure(SSL_CTX *context, int fd, int (*handshake)(SSL *))
{
	SSL *stream = SSL_new(context);

	CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	CHECK(stream && SSL_set_fd(stream, fd) && handshake(stream) == 1);
	return stream;
}

static void relay(SSL_CTX *context, int near, struct sockaddr_in address, int number)
{
	FILE *requests = open_numbered("requests", number, "w");
	FILE *answers = open_numbered("answers", number, "w");
	int far = socket(AF_INET, SOCK_STREAM, 0);
	SSL *source = secure(context, near, SSL_accept), *agent;

	address.sin_port = htons(7447);
	CHECK(!connect(far, (struct sockaddr *)&address, sizeof(address)));
	agent = secure(context, far, SSL_connect);
	while (take(source)) {
		hold_if_wanted();
		if (!pass(agent, requests) || !take(agent) || !pass(source, answers))
			break;
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(7448) };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	SSL_CTX *context = SSL_CTX_new(TLS_method());

	if (argc < 3 || !inet_aton(argv[1], &address.sin_addr))
		errx(2, "usage: relay ADDRESS FOLDER [KIND]");
	holding = mmap(NULL, sizeof(*holding), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(holding != MAP_FAILED && !sem_init(&holding->turn, true, 1) && !chdir(argv[2]));
	holding->kind = argv[3];
	CHECK(SSL_CTX_use_certificate_chain_file(context, "/etc/nestedsgx/agent.crt") == 1);
	CHECK(SSL_CTX_use_PrivateKey_file(context, "/etc/nestedsgx/agent.key", SSL_FILETYPE_PEM) == 1);
	CHECK(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	CHECK(!bind(listener, (struct sockaddr *)&address, sizeof(address)) && !listen(listener, 8));
	dprintf(STDOUT_FILENO, "listening\n");
	for (int number = 0;; number++) {
		int near = accept(listener, NULL, NULL);

		if (!fork()) {
			close(listener);
			relay(context, near, address, number);
			return 0;
		}
		close(near);
	}
}
