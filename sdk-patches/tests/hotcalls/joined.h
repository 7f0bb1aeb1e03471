/* An SDK with no enclave: both bridges are in one process, where a test can steer what they meet. */
#include <sched.h>

#include "app.h"
#include "queue.h"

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
static atomic_int crashed;
/* How many of this thread's next ECALLs find no TCS. */
static _Thread_local int tcs_shortages;
static _Thread_local const struct {
	size_t count;
	nsgx_hot_function functions[];
} *ocalls;

sgx_status_t sgx_destroy_enclave(sgx_enclave_id_t id) { errx(1, "enclave %lu is not to be destroyed", id); }
int sgx_is_enclave_crashed(void) { return crashed; }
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
	if (tcs_shortages) {
		tcs_shortages--;
		return SGX_ERROR_OUT_OF_TCS;
	}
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

static inline void ecalls(long count) { while (count--) call(hot_next, count); }
static inline void ocalls_from_one_ecall(long count) { call(sum_hot, count); }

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

/* Afterwards every listed call of the kind that `run` makes is hot, since neither side gives up. */
static void heat(void (*run)(long))
{
	uint64_t before;

	keep_two_processors();
	enclave = 1;
	call(plain_next, 0);
	queue->caller_spins = queue->responder_spins = UINT64_MAX;
	do {
		before = served();
		run(2);
	} while (served() != before + 2);
}
