/* Built with -mgeneral-regs-only, so the vector registers keep what a function put there. */
#include "probe.h"
#include "enclave.h"

#define MAX_THREADS 8
#define AVX 4

static struct state {
	struct request request;
	void *recovery[5];
	unsigned long function;
} states[MAX_THREADS];

#define DEFINE(name, code, vector)                                                         \
	__asm__(".pushsection .text; run_" #name ": " code "; ret; .set at_" #name ", 0b;" \
		".popsection");                                                            \
	__attribute__((visibility("hidden"))) extern void run_##name(void *, void *),      \
		at_##name(void);
INSTRUCTIONS(DEFINE)

#define ENTRY(name, code, vector) { run_##name, at_##name },
static const struct {
	void (*run)(void *, void *);
	void (*at)(void);
} instructions[] = { INSTRUCTIONS(ENTRY) };

static uint64_t xgetbv(void)
{
	uint32_t low, high;

	__asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
	return (uint64_t)high << 32 | low;
}

#define EACH_VECTOR(code) ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" code "\n.endr"

static void fill_vectors(uint64_t seed)
{
	uint64_t words[64];

	for (int i = 0; i < 64; i++)
		words[i] = seed + i;
	if (xgetbv() & AVX)
		__asm__ volatile(EACH_VECTOR("vmovdqu 32*\\n(%0), %%ymm\\n") : : "r"(words) : "memory");
	else
		__asm__ volatile(EACH_VECTOR("movdqu 16*\\n(%0), %%xmm\\n") : : "r"(words) : "memory");
	__asm__ volatile("movq %0, %%mm3" : : "r"(seed));
}

static bool vectors_are_intact(uint64_t seed)
{
	uint64_t words[64] = { 0 }, mmx;
	int count = xgetbv() & AVX ? 64 : 32;

	if (count == 64)
		__asm__ volatile(EACH_VECTOR("vmovdqu %%ymm\\n, 32*\\n(%0)") : : "r"(words) : "memory");
	else
		__asm__ volatile(EACH_VECTOR("movdqu %%xmm\\n, 16*\\n(%0)") : : "r"(words) : "memory");
	__asm__ volatile("movq %%mm3, %0; emms" : "=r"(mmx));
	while (count--)
		if (words[count] != seed + count)
			return false;
	return mmx == seed;
}

static void count(const struct request *r)
{
	while (!*(volatile uint64_t *)r->b)
		++*(volatile uint64_t *)r->a;
}

static bool hold_state(const struct request *r)
{
	uint64_t own, fs = r->c << 12, gs = r->c << 16, fs_after, gs_after;

	fill_vectors(r->c);
	__asm__ volatile("rdgsbase %0; wrfsbase %1; wrgsbase %2" : "=&r"(own) : "r"(fs), "r"(gs));
	count(r);
	__asm__ volatile("rdfsbase %0; rdgsbase %1; wrgsbase %2"
			 : "=&r"(fs_after), "=&r"(gs_after) : "r"(own) : "memory");
	return vectors_are_intact(r->c) && fs_after == fs && gs_after == gs;
}

static uint64_t sum_heap(const struct request *r)
{
	fill_vectors(r->a);

	uint64_t sum = checksum((uint64_t *)(enclave_heap() + r->a), r->b, r->a, (uint64_t *)r->c);

	return vectors_are_intact(r->a) ? sum : 0;
}

static uint64_t get_key(const struct request *r)
{
	_Alignas(512) struct sgx_key_request request = *(struct sgx_key_request *)r->a;
	_Alignas(16) uint8_t key[16] = { 0 };
	uint64_t status = enclu(EGETKEY, &request, key, NULL);

	memcpy((void *)r->b, key, sizeof(key));
	return status;
}

static uint64_t perform(unsigned long function, struct request *r)
{
	_Alignas(512) uint8_t zeros[512] = { 0 }, report[512];
	struct sgx_secinfo secinfo = { .flags = r->c };
	uint64_t word = r->b;

	switch ((enum probe_function)function) {
	case READ:
		return *(volatile uint64_t *)r->a;
	case WRITE:
		return *(volatile uint64_t *)r->a = r->b;
	case COPY:
		return (uint64_t)memcpy((void *)r->a, (void *)r->b, r->c);
	case CALL:
		return ((uint64_t (*)(void))r->a)();
	case LEAF:
		return enclu(r->a, (void *)r->b, (void *)r->c, (void *)r->d);
	case PAGE_LEAF:
		return enclu(r->a, &secinfo, (void *)r->b, (void *)r->d);
	case REPORT:
		enclu(EREPORT, zeros, zeros, report);
		return (uint64_t)memcpy((void *)r->a, report, sizeof(struct sgx_report));
	case GET_KEY:
		return get_key(r);
	case INSTRUCTION:
		/* The answer after a fault: where it should have been. */
		r->value = (uint64_t)instructions[r->a].at;
		instructions[r->a].run(zeros, zeros);
		return 0;
	case COUNT:
		count(r);
		return 0;
	case ADD:
		while (word--)
			__atomic_fetch_add((uint32_t *)r->a, 1, __ATOMIC_SEQ_CST);
		return 0;
	case ECHO_OCALL: {
		long result = ocall(r->a, &word, sizeof(word));

		return result + word;
	}
	case WAKE:
		__atomic_store_n((uint32_t *)r->a, r->b, __ATOMIC_SEQ_CST);
		return ocall(0, &r->a, sizeof(r->a));
	case HOLD_STATE:
		return hold_state(r);
	case CHECKSUM:
		return sum_heap(r);
	case XGETBV:
		return xgetbv();
	case TIME_STAMP:
		return __builtin_ia32_rdtsc();
	case CPUID:
		__asm__ volatile("xor %%eax, %%eax; cpuid" : "=b"(word) : : "rax", "rcx", "rdx", "memory");
		return (uint32_t)word;
	case NEST:
		__asm__ volatile("ud2" : : : "rbx", "memory");
		return r->value;
	}
	return -1;
}

static void give_up(void)
{
	__builtin_longjmp(states[enclave_thread()].recovery, 1);
}

bool enclave_exception(unsigned int vector, struct sgx_frame *frame)
{
	struct state *state = &states[enclave_thread()];
	struct request *r = &state->request;

	r->faults++;
	r->exitinfo = frame->exitinfo;
	r->errcd = frame->errcd;
	r->maddr = frame->maddr;
	r->rip = frame->rip;
	if (state->function == NEST) {
		r->value = r->value << 8 | 0x80 | vector;
		if (frame == enclave_frame(0))
			__asm__ volatile("xor %%ecx, %%ecx; div %%ecx"
					 : : : "rax", "rbx", "rcx", "rdx", "memory");
	}
	if (r->on_fault == GIVE_UP) {
		frame->rip = (uint64_t)give_up;
		frame->rsp = (frame->rsp & -16) - 8;
	} else if (r->on_fault == EMULATE) {
		frame->rip += 2;
		frame->rbx = EMULATED_EBX;
	}
	return true;
}

long enclave_main(unsigned long function, void *argument)
{
	struct state *state = &states[enclave_thread()];

	state->function = function;
	if (!copy_in(&state->request, argument, sizeof(state->request)))
		return -1;
	if (!__builtin_setjmp(state->recovery))
		state->request.value = perform(function, &state->request);
	return copy_out(argument, &state->request, sizeof(state->request)) ? 0 : -1;
}
