/* An ordinary Linux program, for library OSes to run. Each command ends by printing "COMMAND: ok". */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define WORKERS 4
#define BLOCKS 64
#define BLOCK_BYTES 4096

static const char *argument;

static void hello(void) { puts("Hello, world"); }

static void receive(int fd, char *to, size_t size)
{
	for (ssize_t got; size; to += got, size -= got)
		CHECK((got = read(fd, to, size)) > 0);
}

/* Two ends of a TCP connection over loopback. */
static void connect_pair(int ends[2])
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t size = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	CHECK(!bind(listener, (void *)&address, size) && !listen(listener, 1));
	CHECK(!getsockname(listener, (void *)&address, &size));
	ends[0] = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!connect(ends[0], (void *)&address, size));
	CHECK((ends[1] = accept(listener, NULL, NULL)) >= 0);
	close(listener);
}

static void *echo(void *fd)
{
	char block[BLOCK_BYTES];

	for (ssize_t got; (got = read((long)fd, block, sizeof(block))) > 0;)
		CHECK(write((long)fd, block, got) == got);
	return NULL;
}

/* Sends blocks through an echoing thread into a file, and reads the file back. */
static void *worker(void *number)
{
	char path[256], sent[BLOCK_BYTES], got[BLOCK_BYTES];
	pthread_t peer;
	int ends[2], file;

	connect_pair(ends);
	CHECK(!pthread_create(&peer, NULL, echo, (void *)(long)ends[1]));
	snprintf(path, sizeof(path), "%s/worker-%ld", argument, (long)number);
	CHECK((file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600)) >= 0);
	for (int i = 0; i < BLOCKS; i++) {
		memset(sent, (long)number * BLOCKS + i, sizeof(sent));
		CHECK(write(ends[0], sent, sizeof(sent)) == sizeof(sent));
		receive(ends[0], got, sizeof(got));
		CHECK(write(file, got, sizeof(got)) == sizeof(got));
	}
	CHECK(!fsync(file) && !close(file) && !close(ends[0]) && !pthread_join(peer, NULL));
	CHECK((file = open(path, O_RDONLY)) >= 0);
	for (int i = 0; i < BLOCKS; i++) {
		memset(sent, (long)number * BLOCKS + i, sizeof(sent));
		receive(file, got, sizeof(got));
		CHECK(!memcmp(sent, got, sizeof(got)));
	}
	return NULL;
}

static void threads(void)
{
	pthread_t workers[WORKERS];

	for (long i = 0; i < WORKERS; i++)
		CHECK(!pthread_create(&workers[i], NULL, worker, (void *)i));
	for (int i = 0; i < WORKERS; i++)
		CHECK(!pthread_join(workers[i], NULL));
}

static void read_clock(void)
{
	struct timespec now;

	for (long i = atol(argument); i > 0; i--)
		CHECK(!clock_gettime(CLOCK_MONOTONIC, &now));
}

/* A responder's reading of its own clock would not fit in between this thread's. */
static void thread_clock(void)
{
	long last = 0;

	for (long i = atol(argument); i > 0; i--) {
		struct timespec now;

		for (int j = 0; j < 100; j++)
			CHECK(!clock_gettime(CLOCK_MONOTONIC, &now));
		CHECK(!clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now));
		CHECK(now.tv_sec * 1000000000 + now.tv_nsec >= last);
		last = now.tv_sec * 1000000000 + now.tv_nsec;
	}
}

static void *read_for_ever(void *fd)
{
	read_clock();
	return echo(fd);
}

/* Reads the clock beside ten threads that are blocked on sockets, and exits from under them. */
static void blocked(void)
{
	for (int i = 0; i < 10; i++) {
		pthread_t thread;
		int ends[2];

		connect_pair(ends);
		CHECK(!pthread_create(&thread, NULL, read_for_ever, (void *)(long)ends[1]));
		usleep(200000);
	}
	read_clock();
}

static void forks(void)
{
	char inherited[] = "from the parent", got[sizeof(inherited)];
	int channel[2], status;
	pid_t child;

	CHECK(!pipe(channel) && (child = fork()) >= 0);
	if (!child)
		_exit(write(channel[1], inherited, sizeof(inherited)) == sizeof(inherited) ? 7 : 1);
	receive(channel[0], got, sizeof(got));
	CHECK(!strcmp(got, inherited) && waitpid(child, &status, 0) == child);
	CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

static void write_file(const char *path, const char *bytes, ssize_t size)
{
	int file = open(path, O_WRONLY | O_CREAT, 0600);

	CHECK(file >= 0 && write(file, bytes, size) == size && !close(file));
}

static ssize_t read_file(const char *path, char *to, size_t room)
{
	int file = open(path, O_RDONLY);
	ssize_t size;

	CHECK(file >= 0 && (size = read(file, to, room)) > 0 && !close(file));
	return size;
}

static const char secret[] = "a secret in plain text";

static void store(void) { write_file(argument, secret, sizeof(secret)); }

static void load(void)
{
	char got[100];

	CHECK(read_file(argument, got, sizeof(got)) == sizeof(secret) && !strcmp(got, secret));
}

/* For each number on its input, reads that many blocks of the file, round and round, and answers. */
static void reads(void)
{
	static char block[256 * 1024];
	int file = open(argument, O_RDONLY);
	off_t size, offset = 0;

	CHECK(file >= 0 && (size = lseek(file, 0, SEEK_END)) > 0);
	for (long count; scanf("%ld", &count) == 1; fflush(stdout)) {
		for (; count > 0; count--, offset = (offset + sizeof(block)) % size)
			CHECK(pread(file, block, sizeof(block), offset) == sizeof(block));
		puts("read");
	}
}

/* Gramine's pseudo-files. The report data is 0xc0 0xde, then zeros. */
static void quote(void)
{
	static char bytes[8192] = "\xc0\xde";

	write_file("/dev/attestation/user_report_data", bytes, 64);
	write_file(argument, bytes, read_file("/dev/attestation/quote", bytes, sizeof(bytes)));
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = {
		{ "hello", hello }, { "threads", threads }, { "clock", read_clock }, { "blocked", blocked },
		{ "fork", forks }, { "store", store }, { "load", load }, { "quote", quote },
		{ "reads", reads }, { "thread-clock", thread_clock },
	};

	argument = argc > 2 ? argv[2] : "";
	for (size_t i = 0; argc > 1 && i < sizeof(commands) / sizeof(commands[0]); i++) {
		if (!strcmp(argv[1], commands[i].name)) {
			commands[i].run();
			printf("%s: ok\n", argv[1]);
			return 0;
		}
	}
	errx(2, "unknown command");
}
