/* Many threads on many vCPUs. Needs four of those, and an EPC of at most 8 MiB. */
#include "accounts.h"
#include "growth.h"

#define THREADS 8
#define CPUS 4

CASE(a_thread_moves_between_vcpus)
{
	struct enclave *e = load("probe");

	for (int turn = 0; turn < 3 * CPUS; turn++) {
		pin_to_cpu(turn % CPUS);
		CHECK_EQ(run(e, READ, heap_of(e)), turn);
		run(e, WRITE, heap_of(e), turn + 1);
	}
}

CASE(atomic_operations_meet_across_the_boundary)
{
	const int each = 200000;
	struct enclave *e = load("probe");
	struct visitor visitors[2];
	uint32_t sum = 0;

	for (int i = 0; i < 2; i++) {
		visitors[i] = (struct visitor){ e, i, ADD, .request = { OPERANDS(&sum, each) } };
		start_visit(&visitors[i]);
	}
	for (int i = 0; i < each; i++)
		__atomic_fetch_add(&sum, 1, __ATOMIC_SEQ_CST);
	end_visit(&visitors[0]);
	end_visit(&visitors[1]);
	CHECK_EQ(sum, 3 * each);
}

/* Has thread 1 increment the word on vCPU 1, with no end but a fault. The caller goes to vCPU 0. */
static void start_writer(struct visitor *v, struct enclave *e, void *word)
{
	*v = (struct visitor){ e, 1, COUNT, .request = { OPERANDS(word, &v->stop) } };
	pin_to_cpu(1);
	start_visit(v);
	pin_to_cpu(0);
}

CASE(mprotect_reaches_a_thread_on_another_vcpu)
{
	struct enclave *e = load("probe");
	volatile uint64_t *word = new_memory(SGX_PAGE, MAP_PRIVATE);
	struct visitor writer;

	for (int round = 0; round < 20; round++) {
		CHECK(!mprotect((void *)word, SGX_PAGE, READ_WRITE));
		*word = 0;
		start_writer(&writer, e, (void *)word);
		AWAIT(*word);
		CHECK(!mprotect((void *)word, SGX_PAGE, PROT_READ));

		uint64_t last = *word;

		CHECK_EQ(pthread_join(writer.id, NULL), 0);
		page_fault(writer.request, word);
		CHECK_EQ(*word, last);
	}
}

CASE(emodpr_reaches_a_thread_on_another_vcpu)
{
	struct enclave *e = load("probe");
	struct visitor writer;

	for (uint8_t *page = heap_of(e); page < heap_of(e) + e->image->heap_size; page += SGX_PAGE) {
		start_writer(&writer, e, page);
		AWAIT(run(e, READ, page));
		CHECK(!restrict_page(e, page, SGX_R));
		CHECK_EQ(accept_page(e, page, SGX_REG | SGX_R | SGX_PR), 0);

		uint64_t last = run(e, READ, page);

		CHECK_EQ(pthread_join(writer.id, NULL), 0);
		CHECK(page_fault(writer.request, page) & PF_SGX);
		CHECK_EQ(run(e, READ, page), last);
	}
}

static void *restore_x87_state(void *stop)
{
	_Alignas(16) uint8_t state[512];

	pin_to_cpu(1);
	__builtin_ia32_fxsave(state);
	while (!*(volatile bool *)stop)
		__builtin_ia32_fxrstor(state);
	return NULL;
}

/* On any processor, QEMU's FXRSTOR rewrites the word that holds the first one's SVM state. */
CASE(restoring_x87_state_leaves_the_first_vcpu_alone)
{
	struct enclave *e = load("bare");
	volatile bool stop = false;
	pthread_t other;

	CHECK_EQ(pthread_create(&other, NULL, restore_x87_state, (void *)&stop), 0);
	pin_to_cpu(0);
	for (int i = 0; i < 2000; i++)
		CHECK_EQ(bare(e, BARE_ECHO, i).rsi, i + 1);
	stop = true;
	CHECK_EQ(pthread_join(other, NULL), 0);
}

static _Atomic unsigned long signals, finished;

static void spoil_vectors(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	__asm__ volatile("vzeroall" : : : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7");
	signals++;
}

static void *sum_slice(void *argument)
{
	struct visitor *v = argument;

	v->request = ask(v->enclave, v->thread, CHECKSUM, v->request);
	finished++;
	AWAIT(v->stop);
	return NULL;
}

SLOW_CASE(eight_threads_weather_signals_paging_and_munmap, 600)
{
	/* Far from where the kernel puts anything, so nothing takes its place while it is unmapped. */
	uint64_t *const window = (uint64_t *)0x123400000000, in_window = 0x600d;
	const int file = memfd_create("window", 0);
	struct enclave *e = load("crowd");
	const size_t slice = e->image->heap_size / THREADS;
	struct visitor workers[THREADS];
	unsigned long unmaps = 0, faults = 0;

	CHECK_EQ(sysconf(_SC_NPROCESSORS_ONLN), CPUS);
	COMPARE(e->image->heap_size, >=, 2 * machine_info().epc_pages * SGX_PAGE);
	CHECK_EQ(write(file, &in_window, 8), 8);
	on_signal(SIGUSR1, spoil_vectors, 0);
	for (int i = 0; i < THREADS; i++) {
		workers[i] = (struct visitor){
			e, i, .request = { OPERANDS(i * slice, slice, window), .on_fault = RETRY }
		};
		CHECK_EQ(pthread_create(&workers[i].id, NULL, sum_slice, &workers[i]), 0);
	}
	for (; finished < THREADS; unmaps++) {
		CHECK(mmap(window, SGX_PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) == window);
		usleep(5000);
		for (int i = 0; i < THREADS; i++)
			CHECK_EQ(pthread_kill(workers[i].id, SIGUSR1), 0);
		CHECK(!munmap(window, SGX_PAGE));
	}

	uint64_t *native = new_memory(slice, MAP_PRIVATE);

	for (int i = 0; i < THREADS; i++) {
		struct request answer = end_visit(&workers[i]);

		/* The probe answers 0 if its vector registers changed. */
		CHECK_EQ(answer.value, checksum(native, slice, i * slice, &in_window));
		faults += answer.faults;
	}
	printf("%lu signals, %lu munmaps, %lu faults on the window, %llu evictions\n", signals, unmaps,
	       faults, enclave_info(e).evictions);
	COMPARE(signals, >, THREADS);
	COMPARE(enclave_info(e).evictions, >, machine_info().epc_pages);
}
