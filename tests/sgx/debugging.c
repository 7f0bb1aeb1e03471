/* A debugger's view: ptrace and /proc/PID/mem. */
#include <sys/ptrace.h>
#include <sys/user.h>

#include "subject.h"

#define DBGOPTIN 1
#define INC_RSI_BYTES 3

static struct enclave *load_debug(const char *name)
{
	struct enclave *e = open_image(name);

	e->secs.attributes.flags |= SGX_DEBUG;
	enclave_start(e);
	return e;
}

CASE(proc_mem_reads_and_writes_a_debug_enclave)
{
	struct enclave *e = load_debug("probe");
	uint8_t *edge = heap_of(e) + SGX_PAGE - 3;
	int memory = open("/proc/self/mem", O_RDWR);
	uint64_t word = 0;

	run(e, WRITE, edge, 0x1122334455667788);
	CHECK_EQ(pread(memory, &word, 8, (off_t)edge), 8);
	CHECK_EQ(word, 0x1122334455667788);
	CHECK_EQ(pwrite(memory, "\xaa\xbb\xcc", 3, (off_t)edge + 1), 3);
	CHECK_EQ(run(e, READ, edge), 0x11223344ccbbaa88);
}

/* A stopped child that will call the bare enclave, and exit with 0 if it gets this RSI back. */
static pid_t traced_call(struct enclave *e, uint64_t expected)
{
	pid_t child = fork();
	int status;

	if (!child) {
		CHECK(!ptrace(PTRACE_TRACEME, 0, 0, 0));
		raise(SIGSTOP);
		CHECK_EQ(bare(e, BARE_STEPS, 0).rsi, expected);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK(WIFSTOPPED(status));
	return child;
}

static uint64_t peek(pid_t child, const void *address)
{
	errno = 0;

	uint64_t word = ptrace(PTRACE_PEEKDATA, child, address, 0);

	CHECK(!errno);
	return word;
}

static void poke(pid_t child, const void *address, uint64_t word)
{
	CHECK(!ptrace(PTRACE_POKEDATA, child, address, word));
}

static struct user_regs_struct run_to_trap(pid_t child, enum __ptrace_request how)
{
	struct user_regs_struct registers;
	int status;

	CHECK(!ptrace(how, child, 0, 0));
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, W_STOPCODE(SIGTRAP));
	CHECK(!ptrace(PTRACE_GETREGS, child, 0, &registers));
	return registers;
}

static void finish(pid_t child)
{
	CHECK(!ptrace(PTRACE_CONT, child, 0, 0));
	check_child_passes(child);
}

CASE(a_production_enclave_is_closed_to_both)
{
	struct enclave *e = load("bare");
	const uint8_t *code = (uint8_t *)bare(e, BARE_STEPS, 0).rdx;
	int memory = open("/proc/self/mem", O_RDWR);
	pid_t child = traced_call(e, 3);
	uint64_t word = 0;

	CHECK_ERRNO(pread(memory, &word, 8, (off_t)code), EIO);
	CHECK_ERRNO(pwrite(memory, &word, 8, (off_t)code), EIO);
	CHECK_ERRNO(ptrace(PTRACE_PEEKDATA, child, code, 0), EIO);
	CHECK_ERRNO(ptrace(PTRACE_POKEDATA, child, code, 0xcc), EIO);
	CHECK_ERRNO(ptrace(PTRACE_POKEDATA, child, enclave_tcs(e, 0) + 8, DBGOPTIN), EIO);
	finish(child);
}

CASE(breakpoints_and_single_steps_work_after_opting_in)
{
	struct enclave *e = load_debug("bare");
	const uint8_t *code = (uint8_t *)bare(e, BARE_STEPS, 0).rdx;
	struct sgx_tcs *tcs = (struct sgx_tcs *)enclave_tcs(e, 0);
	struct sgx_frame *frame = (struct sgx_frame *)((uint8_t *)tcs + 2 * SGX_PAGE) - 1;
	pid_t child = traced_call(e, 103);
	uint64_t original = peek(child, code);

	poke(child, &tcs->flags, DBGOPTIN);
	poke(child, code, (original & ~0xfful) | 0xcc);
	CHECK_EQ(run_to_trap(child, PTRACE_CONT).rip, raw_aep);
	CHECK_EQ((uint32_t)peek(child, &tcs->cssa), 1);
	CHECK_EQ((uint32_t)peek(child, &frame->exitinfo), EXITINFO_VALID | 6 << 8 | VECTOR_BP);
	COMPARE(peek(child, &frame->rip) - (uint64_t)code, <=, 1);

	poke(child, code, original);
	poke(child, &frame->rip, (uint64_t)code);
	poke(child, &frame->rsi, 100);
	for (int step = 1; step <= 2; step++) {
		CHECK_EQ(run_to_trap(child, PTRACE_SINGLESTEP).rip, raw_aep);
		CHECK_EQ(peek(child, &frame->rip), code + step * INC_RSI_BYTES);
		CHECK_EQ(peek(child, &frame->rsi), 100 + step);
	}
	finish(child);
}

CASE(a_single_step_passes_over_a_whole_production_call)
{
	struct enclave *e = load("bare");
	pid_t child = traced_call(e, 3);
	uint64_t original = peek(child, raw_aep);
	struct user_regs_struct registers;

	poke(child, raw_aep, (original & ~0xfful) | 0xcc);
	registers = run_to_trap(child, PTRACE_CONT);
	poke(child, raw_aep, original);
	registers.rip--;
	CHECK(!ptrace(PTRACE_SETREGS, child, 0, &registers));

	/* An interrupt may show as a stop at the AEP, with nothing of the enclave in it. */
	while ((registers = run_to_trap(child, PTRACE_SINGLESTEP)).rip == (uint64_t)raw_aep)
		CHECK_EQ(registers.rdx, 0);
	CHECK_EQ(registers.rip, raw_aep + 3);
	CHECK_EQ(registers.rsi, 3);
	finish(child);
}

CASE(a_debugger_can_write_only_the_flags_of_a_tcs)
{
	struct enclave *e = load_debug("bare");
	struct sgx_tcs *tcs = (struct sgx_tcs *)enclave_tcs(e, 0);
	pid_t child = traced_call(e, 3);

	CHECK_ERRNO(ptrace(PTRACE_POKEDATA, child, &tcs->oentry, 0), EIO);
	finish(child);
}
