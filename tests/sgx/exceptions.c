/* Exceptions: inside the enclave, through the vDSO, and as signals. */
#include <ucontext.h>
#include <x86intrin.h>

#include "accounts.h"
#include "convention.h"

#define HARDWARE_EXCEPTION (EXITINFO_VALID | 3 << 8)

CASE(illegal_instructions_fault_as_on_intel)
{
#define ROW(name, code, vector) { #name, vector },
	const struct {
		const char *name;
		int vector;
	} rows[] = { INSTRUCTIONS(ROW) };
	struct enclave *e = load("probe");
	int wrong = 0;

	for (size_t i = 0; i < LENGTH(rows); i++) {
		puts(rows[i].name);

		struct request answer = probe(e, INSTRUCTION, i);
		uint32_t expected = rows[i].vector < 0 ? 0 : HARDWARE_EXCEPTION | rows[i].vector;

		if (answer.exitinfo != expected || answer.rip != answer.value) {
			printf("%s: EXITINFO %#x at %#lx, wanted %#x at %#lx\n", rows[i].name,
			       answer.exitinfo, answer.rip, expected, answer.value);
			wrong++;
		}
	}
	CHECK_EQ(wrong, 0);
}

/* No guest can intercept VMGEXIT, so it cannot be #UD. It must do nothing but visit the host. */
CASE(vmgexit_does_not_leave_the_enclave)
{
	struct enclave *e = load("probe");

	for (int i = 0; i < 20; i++)
		run(e, INSTRUCTION, INSTRUCTION_vmgexit);
	CHECK_EQ(enclave_info(e).eenters, 20);
	CHECK_EQ(enclave_info(e).eexits, 20);
}

CASE(a_handler_can_emulate_cpuid)
{
	struct request answer = ask(load("probe"), 0, CPUID, (struct request){ .on_fault = EMULATE });

	CHECK_EQ(answer.faults, 1);
	CHECK_EQ(answer.value, EMULATED_EBX);
}

CASE(rdtsc_works)
{
	struct enclave *e = load("probe");
	uint64_t before = __rdtsc(), inside = run(e, TIME_STAMP, 0);

	COMPARE(before, <, inside);
	COMPARE(inside, <, __rdtsc());
}

CASE(a_handler_can_fault_on_the_next_ssa_frame)
{
	struct enclave *e = load("probe");
	struct request answer = ask(e, 0, NEST, (struct request){ .on_fault = EMULATE });

	CHECK_EQ(answer.value, (0x80 | VECTOR_UD) << 8 | 0x80 | VECTOR_DE);
	CHECK_EQ(run(e, WRITE, heap_of(e), 5), 5);
}

CASE(exinfo_has_the_exact_address_and_error_code)
{
	struct enclave *e = load("probe");
	uint8_t *absent = new_memory(SGX_PAGE, MAP_PRIVATE);

	munmap(absent, SGX_PAGE);
	CHECK_EQ(page_fault(probe(e, READ, absent + 0x128), absent + 0x128), PF_USER);
	CHECK_EQ(page_fault(probe(e, WRITE, absent + 8), absent + 8), PF_USER | PF_WRITE);
	run(e, READ, e->base);
	CHECK_EQ(page_fault(probe(e, WRITE, e->base + 24), e->base + 24),
		 PF_PRESENT | PF_USER | PF_WRITE);
}

CASE(without_exinfo_a_page_fault_is_only_told_to_the_host)
{
	struct enclave *e = open_image("probe");
	struct request request = { .a = 0x1234 };
	long result;

	e->secs.miscselect = 0;
	enclave_start(e);
	CHECK_ERRNO(enclave_try_call(e, 0, READ, &request, &result), EFAULT);
	CHECK_EQ(enclave_fault.leaf, ERESUME);
	CHECK_EQ(enclave_fault.vector, VECTOR_PF);
	CHECK_EQ(enclave_fault.error_code, PF_USER);
	CHECK_EQ(enclave_fault.address, 0x1000);
}

static _Alignas(16) uint8_t buffer[OCALL_BYTES];
static siginfo_t seen;
static mcontext_t seen_context;

/* What a runtime without the vDSO does: enter again from the handler, and resume by returning. */
static void pass_to_enclave(int signal, siginfo_t *info, void *context)
{
	struct operands operands = { .rdi = ENTER_EXCEPTION, .r8 = (uint64_t)buffer };

	(void)signal;
	seen = *info;
	seen_context = ((ucontext_t *)context)->uc_mcontext;
	CHECK_EQ(seen_context.gregs[REG_RIP], raw_aep);
	CHECK_EQ(seen_context.gregs[REG_RAX], ERESUME);
	raw_enter((void *)seen_context.gregs[REG_RBX], &operands);
	CHECK_EQ(operands.rsi, true);
}

static void check_signal(struct enclave *e, enum probe_function function, uint64_t a, int signal,
			 int code, int vector)
{
	struct request request = { .a = a };
	struct operands operands = { ENTER_CALL, function, (uint64_t)&request, (uint64_t)buffer };

	seen.si_signo = 0;
	on_signal(signal, pass_to_enclave, 0);
	raw_enter(enclave_tcs(e, 0), &operands);
	CHECK_EQ(operands.rdi, EXIT_RETURN);
	CHECK_EQ(request.exitinfo, HARDWARE_EXCEPTION | vector);
	CHECK_EQ(seen.si_signo, signal);
	CHECK_EQ(seen.si_code, code);
	CHECK_EQ(seen_context.gregs[REG_TRAPNO], vector);
}

CASE(exceptions_after_a_raw_entry_are_signals)
{
	struct enclave *e = load("probe");

	check_signal(e, INSTRUCTION, INSTRUCTION_ud2, SIGILL, ILL_ILLOPN, VECTOR_UD);
	CHECK_EQ(seen.si_addr, raw_aep);
	check_signal(e, INSTRUCTION, INSTRUCTION_cpuid, SIGILL, ILL_ILLOPN, VECTOR_UD);
	check_signal(e, INSTRUCTION, INSTRUCTION_divide, SIGFPE, FPE_INTDIV, VECTOR_DE);
	CHECK_EQ(seen.si_addr, raw_aep);
	check_signal(e, INSTRUCTION, INSTRUCTION_hlt, SIGSEGV, SI_KERNEL, VECTOR_GP);

	check_signal(e, READ, 0x12345, SIGSEGV, SEGV_MAPERR, VECTOR_PF);
	CHECK_EQ(seen.si_addr, 0x12000);
	CHECK_EQ(seen_context.gregs[REG_CR2], 0x12000);
	CHECK_EQ(seen_context.gregs[REG_ERR], PF_USER);

	check_signal(e, WRITE, (uint64_t)e->base + 8, SIGSEGV, SEGV_ACCERR, VECTOR_PF);
	CHECK_EQ(seen.si_addr, e->base);
	CHECK_EQ(seen_context.gregs[REG_ERR], PF_PRESENT | PF_USER | PF_WRITE);
}

CASE(an_exception_without_a_handler_kills_the_process)
{
	struct enclave *e = load("bare");
	pid_t child = fork();
	int status;

	if (!child)
		_exit(bare(e, BARE_FILL_AND_FAULT, 0).rdi);
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGILL);
}

CASE(aex_notify_calls_the_enclave_after_each_interrupt)
{
	struct enclave *e = load("notify");

	/* There are three SSA frames, so this ends only if EDECCSSA frees one each time. */
	COMPARE(bare(e, BARE_COUNT_NOTIFICATIONS, 20).rsi, >=, 20);
	CHECK_EQ(bare(e, BARE_ECHO, 1).rsi, 2);
}

CASE(aex_notify_must_agree_between_the_tcs_and_the_attributes)
{
	struct enclave *e = open_image("notify");
	long result;

	e->secs.attributes.flags &= ~SGX_AEXNOTIFY;
	enclave_start(e);
	CHECK_ERRNO(enclave_try_call(e, 0, 0, NULL, &result), EFAULT);
	CHECK_EQ(enclave_fault.leaf, EENTER);
	CHECK_EQ(enclave_fault.vector, VECTOR_GP);
}
