/* The host's side of ECALLs, OCALLs and exceptions. */
#include <dlfcn.h>
#include <err.h>
#include <errno.h>

#include "convention.h"
#include "host.h"

_Thread_local struct fault enclave_fault;

__attribute__((used)) static void *vdso_function;

__attribute__((constructor)) static void find_vdso(void)
{
	void *vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD);

	vdso_function = vdso ? dlsym(vdso, "__vdso_sgx_enter_enclave") : NULL;
}

__asm__(".globl vdso_enter\n"
	"vdso_enter:\n"
	"	push %r12; push %r13; push %r14; push %r15\n"
	"	push 40(%rsp)\n"
	"	call *vdso_function(%rip)\n"
	"	add $8, %rsp\n"
	"	pop %r15; pop %r14; pop %r13; pop %r12\n"
	"	ret\n");

/* One EENTER, and the EEXIT that ends it. `kind` stays 0 after an exception that nobody handled. */
struct visit {
	struct sgx_enclave_run run;
	void *buffer;
	long kind, first, second;
};

static struct visit enter(uint64_t tcs, void *buffer, long kind, long first, long second);

/* ERESUME has to happen on the stack frame of the EENTER, so exceptions are handled from here. */
static int on_exit_or_fault(long rdi, long rsi, long rdx, long rsp, long r8, long r9,
			    struct sgx_enclave_run *run)
{
	struct visit *visit = (struct visit *)run;

	(void)rsp, (void)r8, (void)r9;
	if (run->function == EEXIT) {
		visit->kind = rdi;
		visit->first = rsi;
		visit->second = rdx;
		return 0;
	}
	if (run->function == ERESUME) {
		struct visit handler = enter(run->tcs, visit->buffer, ENTER_EXCEPTION, 0, 0);

		if (handler.kind == EXIT_RETURN && handler.first)
			return ERESUME;
	}
	enclave_fault = (struct fault){ run->function, run->exception_vector,
					run->exception_error_code, run->exception_addr };
	return 0;
}

static struct visit enter(uint64_t tcs, void *buffer, long kind, long first, long second)
{
	struct visit visit = {
		.run = { .tcs = tcs, .user_handler = (uintptr_t)on_exit_or_fault },
		.buffer = buffer,
	};

	if (!vdso_function)
		errx(1, "this kernel's vDSO cannot enter enclaves: it needs CONFIG_X86_SGX");
	vdso_enter(kind, first, second, EENTER, (uintptr_t)buffer, 0, &visit.run);
	return visit;
}

int enclave_try_call(struct enclave *e, unsigned int thread, unsigned long function, void *argument,
		     long *result)
{
	_Alignas(16) uint8_t buffer[OCALL_BYTES];
	uint64_t tcs = (uintptr_t)enclave_tcs(e, thread);
	struct visit visit = enter(tcs, buffer, ENTER_CALL, function, (long)argument);

	while (visit.kind == EXIT_OCALL) {
		long answer = e->ocall ? e->ocall(visit.first, buffer, visit.second) : -1;

		visit = enter(tcs, buffer, ENTER_OCALL_RETURN, answer, 0);
	}
	if (visit.kind != EXIT_RETURN) {
		errno = visit.kind == EXIT_REFUSED ? EPROTO : EFAULT;
		return -1;
	}
	*result = visit.first;
	return 0;
}

long enclave_call(struct enclave *e, unsigned int thread, unsigned long function, void *argument)
{
	long result;

	if (!enclave_try_call(e, thread, function, argument, &result))
		return result;
	if (errno != EFAULT)
		errx(1, "ECALL %lu: thread %u is in the middle of another call", function, thread);
	errx(1, "ECALL %lu: exception %u %s, error code %#x, address %#lx (the base is %p)", function,
	     enclave_fault.vector, enclave_fault.leaf == EENTER ? "on entry" : "in the enclave",
	     enclave_fault.error_code, enclave_fault.address, (void *)e->base);
}
