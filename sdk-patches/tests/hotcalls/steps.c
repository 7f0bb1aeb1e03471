/*
 * Counts a HotCall's instructions by single steps. Both bridges are in this process, with no enclave
 * between them. Caller and responder take turns, each until it has to wait, so the count is exact.
 */
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <ucontext.h>

#include "app.h"
#include "queue.h"

#define GOAL 300
#define CALLS 100
#define TRAP_FLAG 0x100

/* All that the enclave's side exports. */
extern const struct {
	size_t count;
	struct {
		nsgx_hot_function function;
		uint8_t is_private, is_switchless;
	} ecalls[];
} g_ecall_table;

static struct nsgx_hot_queue *queue;
static _Atomic pthread_t ecall_responder;
static _Thread_local const struct {
	size_t count;
	nsgx_hot_function functions[];
} *ocalls;

sgx_status_t sgx_destroy_enclave(sgx_enclave_id_t id) { errx(1, "enclave %lu is not to be destroyed", id); }
int sgx_is_enclave_crashed(void) { return 0; }
sgx_status_t sgx_ocall(unsigned int index, void *arguments) { return ocalls->functions[index](arguments); }

/* The comparisons that an SDK makes, with a range in which nothing lies. */
int sgx_is_outside_enclave(const void *address, size_t size)
{
	static volatile uintptr_t first = 0x1000, last = 0x1fff;
	uintptr_t start = (uintptr_t)address, end = start + size - 1;

	return start <= end && (end < first || start > last);
}

void *sgx_ocalloc(size_t size)
{
	static _Thread_local long block[8];

	return size <= sizeof(block) ? block : NULL;
}

sgx_status_t sgx_ecall(sgx_enclave_id_t id, int index, const void *table, void *arguments)
{
	const struct nsgx_hot_control *control = arguments;

	(void)id;
	ocalls = table;
	if ((size_t)index == g_ecall_table.count - 1 && control->operation == NSGX_HOT_ATTACH) {
		queue = (void *)control->operand;
		/* Responders are woken only where an ordinary call is slow. */
		usleep(2000);
	} else if ((size_t)index == g_ecall_table.count - 1) {
		ecall_responder = pthread_self();
	}
	return g_ecall_table.ecalls[index].function(arguments);
}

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

static void ecalls(long count) { while (count--) call(hot_next, count); }
static void ocalls_from_one_ecall(long count) { call(sum_hot, count); }

/* With two, there is one responder at a time. */
static void keep_two_processors(void)
{
	cpu_set_t processors;

	CHECK(!sched_getaffinity(0, sizeof(processors), &processors));
	if (CPU_COUNT(&processors) < 2) {
		puts("HotCalls need two processors");
		exit(77);
	}
	for (int i = 0; CPU_COUNT(&processors) > 2; i++)
		CPU_CLR(i, &processors);
	CHECK(!sched_setaffinity(0, sizeof(processors), &processors));
}

static uint64_t served(void)
{
	uint64_t total = 0;

	for (int i = 0; i < NSGX_HOT_SLOTS; i++)
		total += nsgx_hot_load(&queue->ecalls[i].served) + nsgx_hot_load(&queue->ocalls[i].served);
	return total;
}

static void count_steps(void (*run)(long), _Atomic pthread_t *responder)
{
	struct sigaction action = { .sa_sigaction = step, .sa_flags = SA_SIGINFO };
	long start, middle, each;
	uint64_t before;

	keep_two_processors();
	enclave = 1;
	call(plain_next, 0);
	queue->caller_spins = queue->responder_spins = UINT64_MAX;
	/* Neither side gives up now, so after one hot call all are hot. */
	do {
		before = served();
		run(2);
	} while (served() != before + 2);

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
