/*
 * Counts a HotCall's instructions by single steps. Caller and responder take turns, each until it has
 * to wait, so the count is exact.
 */
#include <semaphore.h>
#include <signal.h>
#include <ucontext.h>

#include "joined.h"

#define GOAL 300
#define CALLS 100
#define TRAP_FLAG 0x100

static pthread_t caller;
static sem_t turn[2], joined;
static atomic_long steps;

static void step(int signal_number, siginfo_t *cause, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	int me = !pthread_equal(pthread_self(), caller);

	(void)signal_number;
	if (cause->si_code == SI_TKILL) {
		registers[REG_EFL] |= TRAP_FLAG;
		if (me) {
			sem_post(&joined);
			sem_wait(&turn[me]);
		}
		return;
	}
	steps++;
	if (!memcmp((void *)registers[REG_RIP], "\xf3\x90" /* PAUSE */, 2)) {
		sem_post(&turn[!me]);
		sem_wait(&turn[me]);
	}
}

static void count_steps(void (*run)(long), _Atomic pthread_t *responder)
{
	struct sigaction action = { .sa_sigaction = step, .sa_flags = SA_SIGINFO };
	long start, middle, each;

	heat(run);
	caller = pthread_self();
	CHECK(!sem_init(&turn[0], 0, 0) && !sem_init(&turn[1], 0, 0) && !sem_init(&joined, 0, 0));
	CHECK(!sigaction(SIGTRAP, &action, NULL) && !pthread_kill(*responder, SIGTRAP) && !sem_wait(&joined));
	CHECK(!raise(SIGTRAP));
	run(1);
	start = steps;
	run(CALLS);
	middle = steps;
	run(2 * CALLS);
	each = (steps - middle - (middle - start) + CALLS / 2) / CALLS;
	printf("%ld instructions\n", each);
	CHECK(each > 0 && each <= GOAL);
}

static void a_hot_ecall_takes_at_most_300_instructions(void)
{
	count_steps(ecalls, &ecall_responder);
}

static void a_hot_ocall_takes_at_most_300_instructions(void)
{
	count_steps(ocalls_from_one_ecall, &ocall_thread);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_hot_ecall_takes_at_most_300_instructions),
		CASE(a_hot_ocall_takes_at_most_300_instructions),
		{ 0 },
	};

	return run_cases(cases, argc, argv);
}
