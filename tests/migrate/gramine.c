/*
 * gramine PORT: for Gramine, where a parent and its child are two enclaves. Each line from a client
 * goes to the child through a pipe, and the child's count of them comes back through another, with a
 * report for the parent. The answer is the count, or an error if the report is not authentic. After
 * the line "FORK" the parent also forks, for which Gramine attests the new enclave locally.
 */
#include <err.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))

struct question {
	char target[512];
};

struct answer {
	long count;
	char report[432];
};

static void transfer(const char *path, int way, void *bytes, ssize_t size)
{
	int file = open(path, way);

	CHECK((way == O_RDONLY ? read(file, bytes, size) : write(file, bytes, size)) == size && !close(file));
}

static struct answer report(struct question *question, long count)
{
	struct answer answer = { .count = count };
	long data[8] = { count };

	transfer("/dev/attestation/target_info", O_WRONLY, question->target, sizeof(question->target));
	transfer("/dev/attestation/user_report_data", O_WRONLY, data, sizeof(data));
	transfer("/dev/attestation/report", O_RDONLY, answer.report, sizeof(answer.report));
	return answer;
}

static void fork_once(void)
{
	int status;
	pid_t child = fork();

	if (!child)
		_exit(7);
	CHECK(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	int down[2], up[2], listener;
	struct question question;
	struct answer theirs, ours;
	char line[64];

	CHECK(argc == 2 && !pipe(down) && !pipe(up));
	if (!fork()) {
		for (long count = 1; read(down[0], &question, sizeof(question)) == sizeof(question); count++) {
			ours = report(&question, count);
			CHECK(write(up[1], &ours, sizeof(ours)) == sizeof(ours));
		}
		return 1;
	}
	address.sin_port = htons(atoi(argv[1]));
	listener = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	CHECK(!bind(listener, (struct sockaddr *)&address, sizeof(address)) && !listen(listener, 1));
	for (long count = 0;;) {
		int client = accept(listener, NULL, NULL);

		if (read(client, line, sizeof(line)) >= 4) {
			if (!memcmp(line, "FORK", 4))
				fork_once();
			transfer("/dev/attestation/my_target_info", O_RDONLY, &question, sizeof(question));
			CHECK(write(down[1], &question, sizeof(question)) == sizeof(question));
			CHECK(read(up[0], &theirs, sizeof(theirs)) == sizeof(theirs));
			/* Both have one identity, so the child's report is authentic if it is the same as ours. */
			ours = report(&question, ++count);
			if (memcmp(&ours, &theirs, sizeof(ours)))
				dprintf(client, "-the reports differ\r\n");
			else
				dprintf(client, ":%ld\r\n", count);
		}
		close(client);
	}
}
