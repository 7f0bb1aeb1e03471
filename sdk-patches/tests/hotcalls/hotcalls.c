/* HotCalls as a program sees them. Needs two processors. */
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>

#include "app.h"
#include "switches.h"

/* Rarely enough to leave a simulated processor to the responder. */
#define POLL_MICROSECONDS 300000

/* Each TCS has its own stack, and a thread's ordinary ECALLs keep to one TCS while it is free. */
static bool same_stack(long a, long b) { return labs(a - b) < 4096; }

static void heat_ecalls(void)
{
	long own = call(hot_stack, 0);

	while (same_stack(call(hot_stack, 0), own))
		;
}

static void heat_ocalls(void)
{
	do
		CHECK(call(sum_hot, 100) == 100 * 99);
	while (pthread_equal(ocall_thread, pthread_self()));
}

static int responders(void)
{
	DIR *tasks = opendir("/proc/self/task");
	char path[300], name[32];
	int count = 0;

	CHECK(tasks);
	for (struct dirent *task; (task = readdir(tasks));) {
		snprintf(path, sizeof(path), "/proc/self/task/%s/comm", task->d_name);
		FILE *file = fopen(path, "r");

		if (file) {
			count += fgets(name, sizeof(name), file) && !strcmp(name, "hotcalls\n");
			fclose(file);
		}
	}
	closedir(tasks);
	return count;
}

static void lend_vcpus(const char *setting)
{
	FILE *parameter = fopen("/sys/module/nestedsgx/parameters/lend_vcpus", "w");

	CHECK(parameter && fputs(setting, parameter) >= 0 && !fclose(parameter));
}

static void lend_again(void) { lend_vcpus("1"); }

/* So that a call without a switch can only be a HotCall. */
static void load_without_lending(void)
{
	lend_vcpus("0");
	CHECK(!atexit(lend_again));
	load();
}

/* Preemption also switches, so this waits for a run of calls that no timer falls into. */
static void a_hot_ecall_makes_no_vmpl_switch(void)
{
	uint64_t before;

	load_without_lending();
	before = vmpl_switches();
	for (long i = 0; i < 50; i++)
		CHECK(call(plain_next, i) == i + 1);
	CHECK(vmpl_switches() - before >= 2 * 50);
	do {
		before = vmpl_switches();
		for (long i = 0; i < 50; i++)
			CHECK(call(hot_next, i) == i + 1);
	} while (vmpl_switches() != before);
}

/* The two that remain belong to the ECALL around them. */
static void a_hot_ocall_makes_no_vmpl_switch(void)
{
	uint64_t before;

	load_without_lending();
	before = vmpl_switches();
	CHECK(call(sum_plain, 50) == 50 * 49);
	CHECK(vmpl_switches() - before >= 2 + 2 * 50);
	do {
		before = vmpl_switches();
		CHECK(call(sum_hot, 50) == 50 * 49);
	} while (vmpl_switches() - before != 2);
}

/* It starts from the worst state, in which a responder for OCALLs has the spare processor. */
static void nor_does_a_hot_ocall_within_a_hot_ecall(void)
{
	uint64_t before;

	load_without_lending();
	heat_ocalls();
	do {
		before = vmpl_switches();
		for (long i = 0; i < 50; i++)
			CHECK(call(hot_relay, i) == 2 * i);
	} while (vmpl_switches() != before);
	CHECK(pthread_equal(ocall_thread, pthread_self()));
}

static void unlisted_calls_stay_ordinary(void)
{
	load();
	for (long i = 0; i < 200; i++)
		CHECK(call(plain_next, i) == i + 1);
	CHECK(call(sum_plain, 200) == 200 * 199);
	CHECK(responders() == 0);
}

static void one_processor_starts_no_responder(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECK(!sched_setaffinity(0, sizeof(one), &one));
	load();
	for (long i = 0; i < 200; i++)
		CHECK(call(hot_relay, i) == 2 * i);
	CHECK(responders() == 0);
}

static double others_cpu_seconds(void)
{
	return seconds(CLOCK_PROCESS_CPUTIME_ID) - seconds(CLOCK_THREAD_CPUTIME_ID);
}

static void idle_responders_use_no_cpu_and_come_back(void)
{
	double before;

	load();
	heat_ecalls();
	heat_ocalls();
	do {
		before = others_cpu_seconds();
		sleep(1);
	} while (others_cpu_seconds() - before > 0.001);
	CHECK(responders() >= 2);
	heat_ecalls();
	heat_ocalls();
}

static void *mix_calls(void *first)
{
	for (long i = (long)first; i < (long)first + 100; i++) {
		CHECK(call(hot_next, i) == i + 1);
		CHECK(call(hot_relay, i) == 2 * i);
		if (i % 50 == 0)
			CHECK(call(sum_hot, 50) == 50 * 49);
	}
	return NULL;
}

static void each_thread_gets_its_own_answer(void)
{
	pthread_t threads[4];

	load();
	heat_ecalls();
	for (long i = 0; i < 4; i++)
		CHECK(!pthread_create(&threads[i], NULL, mix_calls, (void *)(i * 1000000)));
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], NULL);
}

static int channel[2];

static void *read_on_a_responder(void *result)
{
	decline_reads = true;
	do {
		heat_ocalls();
		*(long *)result = call(read_byte, channel[0]);
	} while (*(long *)result == -EAGAIN);
	return NULL;
}

/* Starts a thread whose OCALL is blocked on a responder. */
static pthread_t block_a_responder(long *result)
{
	pthread_t thread;

	CHECK(!pipe(channel) && !pthread_create(&thread, NULL, read_on_a_responder, result));
	while (!readers)
		usleep(POLL_MICROSECONDS);
	return thread;
}

static void a_blocked_call_leaves_the_others_hot(void)
{
	long result;

	load();
	pthread_t thread = block_a_responder(&result);

	heat_ocalls();
	CHECK(readers == 1 && write(channel[1], "x", 1) == 1);
	pthread_join(thread, NULL);
	CHECK(result == 'x');
}

static void ignore(int signal_number) { (void)signal_number; }

static void a_signal_interrupts_a_blocked_call(void)
{
	struct sigaction action = { .sa_handler = ignore };
	long result;

	CHECK(!sigaction(SIGUSR1, &action, NULL));
	load();
	pthread_t thread = block_a_responder(&result);

	while (pthread_tryjoin_np(thread, NULL)) {
		pthread_kill(thread, SIGUSR1);
		usleep(POLL_MICROSECONDS);
	}
	CHECK(result == -EINTR);
}

static void *read_one(void *unused)
{
	CHECK(call(read_byte, channel[0]) == 'x');
	return unused;
}

/* More calls block than there are slots, and they leave one TCS, which a responder wants too. */
static void the_last_tcs_goes_to_the_program(void)
{
	pthread_t threads[TCS_COUNT - 1];

	load();
	CHECK(!pipe(channel));
	heat_ecalls();
	for (int i = 0; i < TCS_COUNT - 1; i++) {
		CHECK(!pthread_create(&threads[i], NULL, read_one, NULL));
		while (readers <= i)
			call(hot_next, 0);
	}
	for (long i = 0; i < 200; i++)
		CHECK(call(i % 50 ? hot_next : plain_next, i) == i + 1);
	CHECK(call(sum_hot, 100) == 100 * 99);
	for (int i = 0; i < TCS_COUNT - 1; i++)
		CHECK(write(channel[1], "x", 1) == 1);
	for (int i = 0; i < TCS_COUNT - 1; i++)
		pthread_join(threads[i], NULL);
}

static void destroying_an_enclave_ends_its_responders(void)
{
	long result;

	for (int round = 0; round < 2; round++) {
		load();
		heat_ocalls();
		heat_ecalls();
		CHECK(sgx_destroy_enclave(enclave) == SGX_SUCCESS);
		CHECK(hot_next(enclave, &result, 0) == SGX_ERROR_INVALID_ENCLAVE_ID);
		while (responders())
			usleep(POLL_MICROSECONDS);
	}
}

/* Each enclave takes over the record of the one before it, whose id must not lead there. */
static void calls_to_a_destroyed_enclave_do_not_reach_the_next(void)
{
	sgx_enclave_id_t old;
	long result;

	load();
	heat_ecalls();
	old = enclave;
	CHECK(sgx_destroy_enclave(old) == SGX_SUCCESS);
	CHECK(hot_next(0, &result, 0) == SGX_ERROR_INVALID_ENCLAVE_ID);
	load();
	heat_ecalls();
	CHECK(hot_next(old, &result, 0) == SGX_ERROR_INVALID_ENCLAVE_ID);
	CHECK(sgx_destroy_enclave(old) == SGX_ERROR_INVALID_ENCLAVE_ID);
	CHECK(call(hot_next, 1) == 2 && responders() >= 1);
}

static void a_forked_child_makes_ordinary_calls(void)
{
	int status;

	load();
	heat_ocalls();
	pid_t child = fork();

	if (!child)
		_exit(call(sum_hot, 100) != 100 * 99 || call(hot_next, 1) != 2);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	heat_ocalls();
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_hot_ecall_makes_no_vmpl_switch),
		CASE(a_hot_ocall_makes_no_vmpl_switch),
		CASE(nor_does_a_hot_ocall_within_a_hot_ecall),
		CASE(unlisted_calls_stay_ordinary),
		CASE(one_processor_starts_no_responder),
		CASE(idle_responders_use_no_cpu_and_come_back),
		CASE(each_thread_gets_its_own_answer),
		CASE(a_blocked_call_leaves_the_others_hot),
		CASE(a_signal_interrupts_a_blocked_call),
		CASE(the_last_tcs_goes_to_the_program),
		CASE(destroying_an_enclave_ends_its_responders),
		CASE(calls_to_a_destroyed_enclave_do_not_reach_the_next),
		CASE(a_forked_child_makes_ordinary_calls),
		{ 0 },
	};

	return run_cases(cases, argc, argv);
}
