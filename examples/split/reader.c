/*
 * reader PORT BOOK...: a server for enclaves built from book.c. It knows nothing of migration.
 *
 * It answers each line "VERB BOOK FIRST COUNT EDITION" with a number, or with "lost".
 *
 *   WRITE, CHECK, PUBLISH   as in book.h
 *   HOT                     from now on, a thread keeps touching these pages
 *   HEAP                    gives the number, within the enclave, of the heap's first page
 */
#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "book.h"
#include "host.h"

#define MAX_BOOKS 4

static struct enclave books[MAX_BOOKS];
static unsigned int book_count;

static pthread_mutex_t hot_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t hot_changed = PTHREAD_COND_INITIALIZER;
static struct enclave *hot_book;
static struct passage hot;

static void *keep_touching(void *unused)
{
	for (long result;; usleep(20000)) {
		pthread_mutex_lock(&hot_lock);
		while (!hot.count)
			pthread_cond_wait(&hot_changed, &hot_lock);
		enclave_try_call(hot_book, 1, BOOK_TOUCH, &hot, &result);
		pthread_mutex_unlock(&hot_lock);
	}
	return unused;
}

/* False if the enclave is lost. */
static bool answer(const char *line, long *result)
{
	struct passage passage = { 0 };
	unsigned int book = 0;
	char verb[8] = "";

	*result = -1;
	sscanf(line, "%7s %u %" SCNu64 " %" SCNu64 " %" SCNu64, verb, &book, &passage.first,
	       &passage.count, &passage.edition);
	if (book >= book_count)
		return true;
	if (!strcmp(verb, "WRITE"))
		return !enclave_try_call(&books[book], 0, BOOK_WRITE, &passage, result);
	if (!strcmp(verb, "CHECK"))
		return !enclave_try_call(&books[book], 0, BOOK_CHECK, &passage, result);
	if (!strcmp(verb, "PUBLISH"))
		return !enclave_try_call(&books[book], 0, BOOK_PUBLISH, &passage, result);
	if (!strcmp(verb, "HEAP"))
		*result = books[book].image->heap / 4096;
	if (!strcmp(verb, "HOT")) {
		pthread_mutex_lock(&hot_lock);
		hot_book = &books[book];
		hot = passage;
		pthread_cond_signal(&hot_changed);
		pthread_mutex_unlock(&hot_lock);
		*result = 0;
	}
	return true;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	pthread_t thread;

	if (argc < 3 || argc > 2 + MAX_BOOKS)
		errx(2, "usage: reader PORT BOOK...");
	signal(SIGPIPE, SIG_IGN);
	for (; book_count < argc - 2u; book_count++)
		enclave_load(&books[book_count], argv[2 + book_count]);

	address.sin_port = htons(atoi(argv[1]));
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 16))
		err(1, "cannot listen on port %s", argv[1]);
	if (pthread_create(&thread, NULL, keep_touching, NULL))
		errx(1, "cannot start a thread");
	for (;;) {
		FILE *client = fdopen(accept(listener, NULL, NULL), "r");
		char line[128];
		long result;

		if (!client)
			continue;
		while (fgets(line, sizeof(line), client)) {
			if (answer(line, &result))
				dprintf(fileno(client), "%ld\n", result);
			else
				dprintf(fileno(client), "lost\n");
		}
		fclose(client);
	}
}
