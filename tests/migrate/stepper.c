/*
 * stepper STEP... -- COMMAND...: becomes the command, and is stopped each time that it logs the next
 * of the steps. "stopped at STEP" then follows on stderr, and SIGCONT lets it go on.
 *
 * The log's reader has a real-time priority. So on one vCPU the command does nothing more between
 * writing a line and being stopped.
 */
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "nestedsgx: "

static void watch(FILE *log, char **steps, pid_t command)
{
	char line[4096];

	while (fgets(line, sizeof(line), log)) {
		fputs(line, stderr);
		if (*steps && !strncmp(line, PREFIX, strlen(PREFIX)) &&
		    !strncmp(line + strlen(PREFIX), *steps, strlen(*steps))) {
			kill(command, SIGSTOP);
			fprintf(stderr, "stopped at %s\n", *steps++);
		}
	}
}

int main(int argc, char **argv)
{
	pid_t command = getpid(), reader;
	int ends[2], dashes = 1;

	while (dashes < argc && strcmp(argv[dashes], "--"))
		dashes++;
	if (dashes + 1 >= argc)
		errx(2, "usage: stepper STEP... -- COMMAND...");
	argv[dashes] = NULL;
	if (pipe(ends) || (reader = fork()) < 0)
		err(1, "cannot start the reader");
	if (!reader) {
		close(ends[1]);
		watch(fdopen(ends[0], "r"), argv + 1, command);
		return 0;
	}
	if (sched_setscheduler(reader, SCHED_FIFO, &(struct sched_param){ 1 }))
		err(1, "cannot raise the reader's priority");
	dup2(ends[1], STDERR_FILENO);
	close(ends[0]);
	close(ends[1]);
	execvp(argv[dashes + 1], argv + dashes + 1);
	err(1, "cannot run %s", argv[dashes + 1]);
}
