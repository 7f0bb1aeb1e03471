/*
 * client PORT PORT: writes to whichever server on 127.0.0.1 answers, until its stdin ends. Then it
 * reads every key back. Its status is 1 if an acknowledged write was lost.
 */
#include <arpa/inet.h>
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define WRITERS 2
#define KEYS 128
#define GIVE_UP_SECONDS 600

struct writer {
	pthread_t thread;
	long first_key, acknowledged[KEYS], writes[2], lost;
	double longest_gap;
	FILE *server;
	int machine;
};

static int ports[2];
static atomic_bool stopping;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static FILE *reach(int port)
{
	struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	/* A forwarded port can swallow a connection that the guest has dropped. */
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 60, 0 }, sizeof(struct timeval));
	if (!connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return fdopen(fd, "r");
	close(fd);
	return NULL;
}

/* Repeats the request until a server answers. `repeated` tells if one may have seen it twice. */
static long ask(struct writer *w, const char *verb, int key, long value, bool *repeated)
{
	double began = now();
	char line[32];

	for (*repeated = false; now() - began < GIVE_UP_SECONDS; *repeated = true) {
		if (!w->server)
			w->server = reach(ports[w->machine]);
		if (w->server &&
		    dprintf(fileno(w->server), "%s %ld %ld\n", verb, w->first_key + key, value) > 0 &&
		    fgets(line, sizeof(line), w->server)) {
			if (now() - began > w->longest_gap)
				w->longest_gap = now() - began;
			return atol(line);
		}
		if (w->server)
			fclose(w->server);
		w->server = NULL;
		w->machine ^= 1;
		usleep(50000);
	}
	errx(1, "no server answers");
}

static void *write_and_check(void *argument)
{
	struct writer *w = argument;
	bool repeated;

	for (long value = 1; !stopping; value++) {
		int key = value % KEYS;
		long old = ask(w, "SET", key, value, &repeated);

		w->lost += old != w->acknowledged[key] && !(repeated && old == value);
		w->acknowledged[key] = value;
		w->writes[w->machine]++;
		usleep(20000);
	}
	for (int key = 0; key < KEYS; key++)
		w->lost += ask(w, "GET", key, 0, &repeated) != w->acknowledged[key];
	return NULL;
}

int main(int argc, char **argv)
{
	static struct writer writers[WRITERS];
	long writes[2] = { 0 }, lost = 0;
	double gap = 0;

	if (argc != 3)
		errx(2, "usage: client PORT PORT");
	signal(SIGPIPE, SIG_IGN);
	ports[0] = atoi(argv[1]);
	ports[1] = atoi(argv[2]);
	for (int i = 0; i < WRITERS; i++) {
		writers[i].first_key = ((long)getpid() * WRITERS + i) * KEYS;
		if (pthread_create(&writers[i].thread, NULL, write_and_check, &writers[i]))
			errx(1, "cannot start a thread");
	}
	while (getchar() != EOF)
		;
	stopping = true;
	for (struct writer *w = writers; w < writers + WRITERS; w++) {
		pthread_join(w->thread, NULL);
		writes[0] += w->writes[0];
		writes[1] += w->writes[1];
		lost += w->lost;
		gap = w->longest_gap > gap ? w->longest_gap : gap;
	}
	printf("%ld writes acknowledged by A and %ld by B, %ld lost; longest gap %.0f ms\n",
	       writes[0], writes[1], lost, gap * 1000);
	return lost != 0;
}
