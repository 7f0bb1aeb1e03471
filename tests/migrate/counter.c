/*
 * counter ADDRESS KEY: keeps one connection to the key-value server, and adds one to the key twice a
 * second. It prints each count, and ends if the connection does or an answer is wrong.
 */
#include <err.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, *address;
	long count, old;
	FILE *answers;
	int server;

	if (argc != 3 || getaddrinfo(argv[1], "7000", &hints, &address))
		errx(2, "usage: counter ADDRESS KEY");
	server = socket(address->ai_family, SOCK_STREAM, 0);
	if (connect(server, address->ai_addr, address->ai_addrlen) || !(answers = fdopen(server, "r")))
		err(1, "cannot connect to %s", argv[1]);
	dprintf(server, "GET %s\n", argv[2]);
	if (fscanf(answers, "%ld", &count) != 1)
		errx(1, "the server does not answer");
	for (;; usleep(500000)) {
		dprintf(server, "SET %s %ld\n", argv[2], count + 1);
		if (fscanf(answers, "%ld", &old) != 1)
			errx(1, "the connection has ended");
		if (old != count)
			errx(1, "the count is %ld, not %ld", old, count);
		dprintf(STDOUT_FILENO, "%ld\n", ++count);
	}
}
