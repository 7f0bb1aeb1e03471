/* What crosses the enclave's boundary in registers, and what must not. */
#include <ucontext.h>

#include "subject.h"

#define ARITHMETIC_FLAGS 0x8d5

static struct enclave *e;
static uint64_t own_fs, own_gs;
static volatile uint64_t filled, interruptions;

static uint64_t fs_base(void)
{
	uint64_t base;

	__asm__ volatile("rdfsbase %0" : "=r"(base));
	return base;
}

static uint64_t gs_base(void)
{
	uint64_t base;

	__asm__ volatile("rdgsbase %0" : "=r"(base));
	return base;
}

static void note_bases(void)
{
	own_fs = fs_base();
	own_gs = 0x7654321000;
	__asm__ volatile("wrgsbase %0" : : "r"(own_gs));
}

static void check_bases(void)
{
	CHECK_EQ(fs_base(), own_fs);
	CHECK_EQ(gs_base(), own_gs);
}

/* Ends the case. The SDM calls this the synthetic state. */
static void check_exit_state(int signal, siginfo_t *info, void *context)
{
	const mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
	const greg_t *r = machine->gregs;
	const int zeroed[] = { REG_RDX, REG_RSI, REG_RDI, REG_R8,  REG_R9, REG_R10,
			       REG_R11, REG_R12, REG_R13, REG_R14, REG_R15 };
	const struct _fpx_sw_bytes *extent = (const void *)((const char *)machine->fpregs + 464);
	const uint64_t secret = BARE_SECRET;

	(void)info;
	/* The first tick after `filled` could still be ahead of the general registers. */
	if (signal == SIGALRM && (!filled || ++interruptions < 3))
		return;
	check_bases();
	CHECK_EQ(r[REG_RIP], raw_aep);
	CHECK_EQ(r[REG_RAX], ERESUME);
	CHECK_EQ(r[REG_RBX], enclave_tcs(e, 0));
	CHECK_EQ(r[REG_RCX], raw_aep);
	CHECK_EQ(r[REG_RSP], raw_rsp);
	CHECK_EQ(r[REG_RBP], raw_rbp);
	CHECK_EQ(r[REG_EFL] & ARITHMETIC_FLAGS, 0);
	for (size_t i = 0; i < LENGTH(zeroed); i++)
		CHECK_EQ(r[zeroed[i]], 0);
	COMPARE(extent->xstate_size, >=, 832);
	CHECK(!memmem(machine->fpregs, extent->xstate_size, &secret, 6));
	/* The enclave rounds towards zero. */
	CHECK_EQ(machine->fpregs->mxcsr & 0x6000, 0);
	_exit(0);
}

CASE(no_register_survives_an_exception)
{
	e = load("bare");
	note_bases();
	on_signal(SIGILL, check_exit_state, 0);
	bare(e, BARE_FILL_AND_FAULT, 0);
	FAIL("no exception");
}

CASE(no_register_survives_an_interrupt)
{
	e = load("bare");
	note_bases();
	on_signal(SIGALRM, check_exit_state, 0);
	tick_every(20000);
	bare(e, BARE_FILL_AND_LOOP, (uint64_t)&filled);
	FAIL("the loop ended");
}

static void check_lowered_stack(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	CHECK_EQ(((ucontext_t *)context)->uc_mcontext.gregs[REG_RSP], raw_rsp - 0x2000);
	COMPARE(context, <, raw_rsp - 0x2000);
	_exit(0);
}

CASE(an_exit_takes_the_stack_pointer_from_the_ssa)
{
	e = load("bare");
	on_signal(SIGILL, check_lowered_stack, 0);
	bare(e, BARE_LOWER_STACK, 0x2000);
	FAIL("no exception");
}

CASE(vector_registers_pass_through_entry_and_exit)
{
	struct operands operands = { .rdi = BARE_ECHO, .rsi = 41 };
	void *tcs = enclave_tcs(load("bare"), 0);
	uint64_t out;

	__asm__ volatile("movq %0, %%xmm1" : : "r"(0x1122334455667788) : "xmm1");
	raw_enter(tcs, &operands);
	__asm__ volatile("movq %%xmm2, %0" : "=r"(out));
	CHECK_EQ(operands.rdx, 0x1122334455667788);
	CHECK_EQ(out, 42);
}

CASE(entry_loads_the_bases_from_the_tcs_and_exit_restores_them)
{
	e = load("bare");
	note_bases();

	struct operands inside = bare(e, BARE_BASES, 0);

	check_bases();
	CHECK_EQ(inside.rsi, enclave_tcs(e, 0) + 4 * SGX_PAGE);
	CHECK_EQ(inside.rdx, enclave_tcs(e, 0) + 4 * SGX_PAGE);
}

static volatile uint64_t count, stop;

static void stop_after_ten(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	check_bases();
	/* The handler's own use of these must not reach the enclave. */
	__asm__ volatile("vzeroall" : : : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7");
	if (count && ++interruptions == 10)
		stop = 1;
}

static void hold_state_under_signals(struct enclave *subject, int flags)
{
	count = stop = interruptions = 0;
	note_bases();
	on_signal(SIGALRM, stop_after_ten, flags);
	tick_every(10000);
	CHECK(run(subject, HOLD_STATE, &count, &stop, 0xabcdef));
	tick_every(0);
	check_bases();
}

CASE(a_signal_handler_sees_the_applications_bases)
{
	hold_state_under_signals(load("probe"), 0);
}

CASE(so_does_one_on_an_alternate_stack)
{
	stack_t stack = { .ss_sp = new_memory(MIB, MAP_PRIVATE), .ss_size = MIB };

	CHECK(!sigaltstack(&stack, NULL));
	hold_state_under_signals(load("probe"), SA_ONSTACK);
}

CASE(every_xfrm_runs_and_keeps_its_state)
{
	const uint64_t widest = open_image("probe")->secs.attributes.xfrm;
	const uint64_t choices[] = { 3, 7, 0xe7, 0x203, 0x207, 0x2e7 };

	CHECK_EQ(widest & 0x207, 0x207);
	for (size_t i = 0; i < LENGTH(choices); i++) {
		if (choices[i] & ~widest)
			continue;
		printf("XFRM %#lx\n", choices[i]);
		e = open_image("probe");
		e->secs.attributes.xfrm = choices[i];
		enclave_start(e);
		CHECK_EQ(run(e, XGETBV, 0), choices[i]);
		CHECK_EQ(probe(e, INSTRUCTION, INSTRUCTION_avx).exitinfo & 0xff,
			 choices[i] & 4 ? 0 : VECTOR_UD);
		hold_state_under_signals(e, 0);
		unload(e);
	}
}

CASE(state_outside_the_xfrm_stays_the_applications)
{
	struct operands operands = { .rdi = BARE_ECHO };
	uint64_t in[4] = { 1, 2, 3, 4 }, out[4];

	e = open_image("bare");
	e->secs.attributes.xfrm = 3;
	enclave_start(e);

	void *tcs = enclave_tcs(e, 0);

	__asm__ volatile("vmovdqu %0, %%ymm9" : : "m"(in) : "xmm9");
	raw_enter(tcs, &operands);
	__asm__ volatile("vmovdqu %%ymm9, %0" : "=m"(out));
	CHECK(!memcmp(in, out, sizeof(in)));
}
