/* Telling ENCLU from any other invalid opcode, and the module's comings and goings. */
#include <setjmp.h>
#include <sys/syscall.h>

#include "accounts.h"

static sigjmp_buf escape;
static siginfo_t caught;

static void catch(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	caught = *info;
	siglongjmp(escape, 1);
}

/* The signal that this code raises at the very end of a mapping. */
static int signal_from(const char *code, int protection)
{
	uint8_t *page = new_memory(2 * SGX_PAGE, MAP_PRIVATE);
	uint8_t *start = page + SGX_PAGE - strlen(code);

	memcpy(start, code, strlen(code));
	CHECK(!mprotect(page, SGX_PAGE, protection) && !munmap(page + SGX_PAGE, SGX_PAGE));
	on_signal(SIGILL, catch, 0);
	on_signal(SIGSEGV, catch, 0);
	if (!sigsetjmp(escape, 1))
		__asm__ volatile("call *%0" : : "r"(start), "a"(0));
	if (caught.si_signo == SIGILL)
		CHECK(caught.si_code == ILL_ILLOPN && caught.si_addr == start);
	return caught.si_signo;
}

/* Leaf 0 raises #GP outside an enclave. Execute-only code is closed to the kernel's reads too. */
CASE(only_enclu_is_emulated_whether_or_not_the_code_can_be_read)
{
	for (int readable = 0; readable < 2; readable++) {
		int protection = PROT_EXEC | (readable ? PROT_READ : 0);

		CHECK_EQ(signal_from("\x0f\x01\xd7", protection), SIGSEGV);
		CHECK_EQ(signal_from("\x0f\x01\xcf", protection), SIGILL);
		CHECK_EQ(signal_from("\x0f\x0b", protection), SIGILL);
	}
}

CASE(a_blocked_or_ignored_fault_still_kills)
{
	for (int blocked = 0; blocked < 2; blocked++) {
		pid_t child = fork();
		sigset_t all;
		int status;

		if (!child) {
			sigfillset(&all);
			if (blocked)
				sigprocmask(SIG_BLOCK, &all, NULL);
			else
				signal(SIGSEGV, SIG_IGN);
			raw_enter(NULL, &(struct operands){ 0 });
			_exit(0);
		}
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
	}
}

static long remove_module(void)
{
	return syscall(SYS_delete_module, "nestedsgx", O_NONBLOCK);
}

static void use_an_enclave(void)
{
	pid_t child = fork();

	if (!child) {
		struct enclave *e = load("bare");

		CHECK_EQ(bare(e, BARE_ECHO, 1).rsi, 2);
		CHECK_ERRNO(remove_module(), EWOULDBLOCK);
		_exit(0);
	}
	check_child_passes(child);
}

/* Its devices come back without their groups, so this is the last case of its guest. */
CASE(the_module_unloads_only_when_idle_and_loads_again)
{
	int module = open(beside_program("../../lib/nestedsgx/nestedsgx.ko"), O_RDONLY);

	CHECK(module >= 0);
	use_an_enclave();
	AWAIT(!remove_module());
	CHECK_ERRNO(access("/dev/sgx_enclave", F_OK), ENOENT);
	CHECK(!syscall(SYS_finit_module, module, "", 0));
	use_an_enclave();
}
