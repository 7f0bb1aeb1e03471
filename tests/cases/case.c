#include "case.h"

#include <err.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static struct test_case *cases, **last = &cases;
static const char *directory;

void register_case(struct test_case *test)
{
	*last = test;
	last = &test->next;
}

void fail_at(const char *file, int line, const char *format, ...)
{
	va_list arguments;
	char message[1024];

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	printf("%s:%d: %s\n", file, line, message);
	_exit(1);
}

void skip(const char *reason)
{
	puts(reason);
	_exit(77);
}

const char *beside_program(const char *name)
{
	static _Thread_local char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", directory, name);
	return path;
}

void check_child_passes(pid_t child)
{
	int status;

	CHECK(child > 0);
	CHECK_EQ(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
	CHECK_EQ(status, 0);
}

void *new_memory(size_t size, int sharing)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

void pin_to_cpu(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(!sched_setaffinity(0, sizeof(set), &set));
}

void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	if (fd < 0 || write(fd, text, strlen(text)) < 0)
		FAIL("cannot write %s to %s: %m", text, path);
	close(fd);
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: %s --list | CASE", argv[0]);
	setlinebuf(stdout);
	directory = dirname(strdup(argv[0]));

	bool list = !strcmp(argv[1], "--list");

	for (struct test_case *test = cases; test; test = test->next) {
		if (list) {
			printf("%s %u\n", test->name, test->seconds);
		} else if (!strcmp(argv[1], test->name)) {
			test->run();
			return 0;
		}
	}
	if (!list)
		errx(2, "there is no case %s: see --list", argv[1]);
}
