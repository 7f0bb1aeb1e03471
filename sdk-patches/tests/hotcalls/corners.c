/* What HotCalls do in states that a real enclave reaches only by a race, or cannot come back from. */
#include <signal.h>

#include "joined.h"

static void an_aborted_enclave_gets_no_hot_ecall(void)
{
	long result = 0;

	heat(ecalls);
	crashed = 1;
	CHECK(hot_next(enclave, &result, 1) == SGX_ERROR_ENCLAVE_CRASHED && result != 2);
}

static void an_aborted_enclave_makes_no_hot_ocall(void)
{
	uint64_t before;

	heat(ocalls_from_one_ecall);
	before = served();
	crashed = 1;
	ocalls_from_one_ecall(2);
	CHECK(served() == before && pthread_equal(ocall_thread, pthread_self()));
}

/* The list has `hot_read unless fd=-3`. */
static void an_excepted_ocall_stays_on_its_thread(void)
{
	heat(ocalls_from_one_ecall);
	decline_reads = true;
	CHECK(call(read_byte, -2) == -EBADF);
	CHECK(call(read_byte, -3) == -EAGAIN);
}

/* There is room for one responder, and each of these ECALLs gives the OCALLs' responder work. */
static void ecalls_get_the_place_of_a_responder_that_only_they_keep_busy(void)
{
	heat(ocalls_from_one_ecall);
	for (long i = 0; !nsgx_hot_load(&queue->nested[0].served); i++)
		CHECK(call(hot_relay, i) == 2 * i);
}

/* The second shortage is that of a thread which failed while the first was ending the responders. */
static void each_call_that_a_responder_kept_from_a_tcs_is_made(void)
{
	long result;

	heat(ecalls);
	for (int i = 0; i < 2; i++) {
		tcs_shortages = 1;
		CHECK(plain_next(enclave, &result, i) == SGX_SUCCESS && result == i + 1);
	}
}

static void a_shortage_that_no_responder_caused_is_reported(void)
{
	long result;

	heat(ocalls_from_one_ecall);
	tcs_shortages = 1;
	CHECK(plain_next(enclave, &result, 0) == SGX_ERROR_OUT_OF_TCS);
}

static atomic_int broken_pipes;

static void count_broken_pipe(int signal_number) { broken_pipes += signal_number == SIGPIPE; }

/* A thread takes a pending signal before it returns from the system call of its next OCALL. */
static int broken_pipes_on_a_responder(int how)
{
	sigset_t only;

	CHECK(signal(SIGPIPE, count_broken_pipe) != SIG_ERR);
	CHECK(!sigemptyset(&only) && !sigaddset(&only, SIGPIPE) && !pthread_sigmask(how, &only, NULL));
	heat(ocalls_from_one_ecall);
	CHECK(!pthread_kill(ocall_thread, SIGPIPE) && call(read_byte, -2) == -EBADF);
	return broken_pipes;
}

static void a_responder_takes_sigpipe(void) { CHECK(broken_pipes_on_a_responder(SIG_UNBLOCK) == 1); }

static void a_responder_blocks_sigpipe_if_the_program_does(void)
{
	CHECK(broken_pipes_on_a_responder(SIG_BLOCK) == 0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(an_aborted_enclave_gets_no_hot_ecall),
		CASE(an_aborted_enclave_makes_no_hot_ocall),
		CASE(an_excepted_ocall_stays_on_its_thread),
		CASE(ecalls_get_the_place_of_a_responder_that_only_they_keep_busy),
		CASE(each_call_that_a_responder_kept_from_a_tcs_is_made),
		CASE(a_shortage_that_no_responder_caused_is_reported),
		CASE(a_responder_takes_sigpipe),
		CASE(a_responder_blocks_sigpipe_if_the_program_does),
		{ 0 },
	};

	return run_cases(cases, argc, argv);
}
