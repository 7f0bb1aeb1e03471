#include "subject.h"

#include <sys/time.h>

struct enclave *open_image(const char *name)
{
	struct enclave *e = malloc(sizeof(*e));
	char file[64];

	snprintf(file, sizeof(file), "../enclaves/%s.enclave", name);
	CHECK(e && !enclave_open(e, beside_program(file)));
	return e;
}

struct enclave *load(const char *name)
{
	struct enclave *e = open_image(name);

	enclave_start(e);
	return e;
}

void unload(struct enclave *e)
{
	enclave_destroy(e);
	free(e);
}

uint8_t *heap_of(const struct enclave *e)
{
	return e->base + e->image->heap;
}

struct request ask(struct enclave *e, unsigned int thread, enum probe_function function,
		   struct request request)
{
	CHECK_EQ(enclave_call(e, thread, function, &request), 0);
	return request;
}

uint64_t value_of(struct request answer, const char *file, int line)
{
	if (answer.faults)
		fail_at(file, line, "exception %u at %#lx, error code %#x, address %#lx",
			answer.exitinfo & 0xff, answer.rip, answer.errcd, answer.maddr);
	return answer.value;
}

uint32_t page_fault_of(struct request answer, uint64_t address, const char *file, int line)
{
	if (!answer.faults)
		fail_at(file, line, "no fault at %#lx: the value is %#lx", address, answer.value);
	if ((answer.exitinfo & 0xff) != VECTOR_PF || answer.maddr != address)
		fail_at(file, line, "exception %u for address %#lx, wanted a page fault for %#lx",
			answer.exitinfo & 0xff, answer.maddr, address);
	return answer.errcd;
}

static void *visit(void *argument)
{
	struct visitor *v = argument;

	v->request = ask(v->enclave, v->thread, v->function, v->request);
	return NULL;
}

void start_visit(struct visitor *v)
{
	CHECK_EQ(pthread_create(&v->id, NULL, visit, v), 0);
}

void start_counting(struct visitor *v, struct enclave *e, unsigned int thread,
		    enum probe_function function)
{
	*v = (struct visitor){
		.enclave = e,
		.thread = thread,
		.function = function,
		.request = { OPERANDS(&v->count, &v->stop, 0x5eed0 + thread) },
	};
	start_visit(v);
	AWAIT(v->count);
}

struct request end_visit(struct visitor *v)
{
	v->stop = 1;
	CHECK_EQ(pthread_join(v->id, NULL), 0);
	return v->request;
}

_Thread_local uint64_t raw_rsp, raw_rbp;

/* After an AEX, RAX, RBX and RCX are set for ERESUME, so the one ENCLU is its own AEP. */
__asm__(".globl raw_enter, raw_aep\n"
	"raw_enter:\n"
	"	push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; push %rsi\n"
	"	mov %rsp, %fs:raw_rsp@tpoff; mov %rbp, %fs:raw_rbp@tpoff\n"
	"	mov %rdi, %rbx\n"
	"	mov (%rsi), %rdi; mov 16(%rsi), %rdx; mov 24(%rsi), %r8; mov 8(%rsi), %rsi\n"
	"	lea raw_aep(%rip), %rcx\n"
	"	mov $2, %eax\n"
	"raw_aep:\n"
	"	enclu\n"
	"	pop %rax\n"
	"	mov %rdi, (%rax); mov %rsi, 8(%rax); mov %rdx, 16(%rax); mov %r8, 24(%rax)\n"
	"	pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
	"	ret\n");

struct operands bare(struct enclave *e, uint64_t function, uint64_t rsi)
{
	struct operands operands = { .rdi = function, .rsi = rsi };

	raw_enter(enclave_tcs(e, 0), &operands);
	return operands;
}

void on_signal(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags };

	CHECK(!sigaction(signal, &action, NULL));
}

void tick_every(long microseconds)
{
	struct timeval period = { .tv_usec = microseconds };

	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
}
