/* Test cases in C, for the rig. Each runs in a process of its own, and ends at its first failure. */
#ifndef TESTS_CASE_H
#define TESTS_CASE_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct test_case {
	const char *name;
	unsigned int seconds;
	void (*run)(void);
	struct test_case *next;
};

void register_case(struct test_case *);

#define SLOW_CASE(name, seconds)                                          \
	static void name(void);                                           \
	__attribute__((constructor)) static void register_##name(void)    \
	{                                                                 \
		static struct test_case it = { #name, seconds, name, 0 }; \
		register_case(&it);                                       \
	}                                                                 \
	static void name(void)

#define CASE(name) SLOW_CASE(name, 120)

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

__attribute__((format(printf, 3, 4))) _Noreturn void fail_at(const char *file, int line,
							     const char *format, ...);
_Noreturn void skip(const char *reason);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s (errno: %m)", #condition))

#define COMPARE(left, operator, right)                                                      \
	do {                                                                                \
		long left_ = (long)(left), right_ = (long)(right);                          \
		if (!(left_ operator right_))                                               \
			FAIL("%s %s %s: %ld (%#lx) against %ld (%#lx)", #left, #operator, #right, \
			     left_, left_, right_, right_);                                 \
	} while (0)

#define CHECK_EQ(left, right) COMPARE(left, ==, right)

/* The call returns -1 or MAP_FAILED, and sets errno to this. */
#define CHECK_ERRNO(call, expected)                                          \
	do {                                                                 \
		if ((long)(call) != -1)                                      \
			FAIL("%s succeeded, wanted %s", #call, #expected);   \
		if (errno != (expected))                                     \
			FAIL("%s: %m, wanted %s", #call, #expected);         \
	} while (0)

/* The path of a file that was built beside the test program. It lasts until the next call. */
const char *beside_program(const char *name);

/* Waits for a child, and fails unless it exits with 0. */
void check_child_passes(pid_t child);

/* Anonymous, readable and writable. `sharing` is MAP_PRIVATE or MAP_SHARED. */
void *new_memory(size_t size, int sharing);

/* Keeps this thread, and those that it then starts, on one CPU. */
void pin_to_cpu(int cpu);

void write_file(const char *path, const char *text);

/* Polls until the condition holds. The case's time-out ends a wait that never does. */
#define AWAIT(condition)         \
	while (!(condition))     \
		usleep(2000)

#endif
