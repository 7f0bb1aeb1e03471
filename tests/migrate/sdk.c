/*
 * sdk PORT [--hot]: built with Intel's SDK. Two threads call the enclave without end, and check each
 * result. A client's line is answered with a count of the lines, once both have made a new call.
 */
#include <netinet/in.h>

#include "app.h"

#define THREADS 2

static atomic_long calls[THREADS];
static bool hot;

static void *work(void *argument)
{
	for (atomic_long *count = argument;; ++*count) {
		CHECK(call(hot ? hot_next : plain_next, *count) == *count + 1);
		CHECK(call(hot ? sum_hot : sum_plain, 4) == 12);
		usleep(10000);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	pthread_t thread;
	char line[64];

	CHECK(argc >= 2);
	hot = argc > 2;
	load();
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&thread, NULL, work, &calls[i]));
	address.sin_port = htons(atoi(argv[1]));
	CHECK(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	CHECK(!bind(listener, (struct sockaddr *)&address, sizeof(address)) && !listen(listener, 1));
	for (long lines = 0;;) {
		int client = accept(listener, NULL, NULL);

		if (read(client, line, sizeof(line)) > 0) {
			for (int i = 0; i < THREADS; i++)
				for (long seen = calls[i]; calls[i] < seen + 2;)
					usleep(10000);
			dprintf(client, ":%ld\r\n", ++lines);
		}
		close(client);
	}
}
