/* An enclave's mapping as its own process finds it. The driver steps over each write. */
#include <sys/ucontext.h>

#include "accounts.h"

#define TRAP_FLAG 0x100

static volatile uint64_t *target;

static void *write_and_read(void *value)
{
	for (int i = 0; i < 10; i++) {
		*target = (uint64_t)value;
		CHECK_EQ(*target, -1);
	}
	return NULL;
}

static volatile bool finished;

static void *only_read(void *unused)
{
	for (; !finished; usleep(100))
		CHECK_EQ(*target, -1);
	return unused;
}

CASE(no_thread_or_process_sees_anothers_write)
{
	pthread_t reader, writers[3];

	target = (uint64_t *)heap_of(load("probe"));

	pid_t child = fork();

	CHECK(!pthread_create(&reader, NULL, only_read, NULL));
	for (size_t i = 0; i < LENGTH(writers); i++)
		CHECK(!pthread_create(&writers[i], NULL, write_and_read, (void *)i));
	for (size_t i = 0; i < LENGTH(writers); i++)
		CHECK(!pthread_join(writers[i], NULL));
	finished = true;
	CHECK(!pthread_join(reader, NULL));
	if (child)
		check_child_passes(child);
}

static volatile int signals;

static void check_nothing_shows(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	CHECK(!(((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] & TRAP_FLAG));
	CHECK_EQ(*target, -1);
	signals++;
}

CASE(a_signal_handler_sees_neither_the_step_nor_the_write)
{
	target = (uint64_t *)heap_of(load("probe"));
	on_signal(SIGALRM, check_nothing_shows, 0);
	tick_every(10000);
	while (signals < 50)
		*target = 0;
	tick_every(0);
}

CASE(a_write_keeps_its_other_effects_and_may_span_pages)
{
	uint8_t *heap = heap_of(load("probe")), *to = heap + SGX_PAGE - 8;
	uint64_t old = 1, count = 16;

	__asm__ volatile("xchg %0, %1" : "+r"(old), "+m"(*(uint64_t *)(to + 4)));
	CHECK_EQ(old, -1);
	__asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(0) : "memory");
	CHECK(to == heap + SGX_PAGE + 8 && !count);
	CHECK_EQ(*(volatile uint64_t *)(heap + SGX_PAGE - 4), -1);
}

CASE(a_system_calls_write_is_dropped)
{
	target = (uint64_t *)heap_of(load("probe"));
	CHECK_EQ(*target, -1);
	CHECK_EQ(read(open("/dev/zero", O_RDONLY), (void *)target, 8), 8);
	CHECK_EQ(*target, -1);
}

CASE(mprotect_does_not_open_the_page_of_ones)
{
	target = (uint64_t *)heap_of(load("probe"));
	CHECK(!mprotect((void *)target, SGX_PAGE, PROT_READ));
	CHECK_EQ(*target, -1);
	CHECK(!mprotect((void *)target, SGX_PAGE, READ_WRITE));
	*target = 0;
	CHECK_EQ(*target, -1);
}

static uint64_t switches_for_flushes(int count)
{
	volatile char *page = new_memory(SGX_PAGE, MAP_PRIVATE);
	uint64_t before = vmpl_switches();

	while (count--) {
		*page = 1;
		CHECK(!madvise((void *)page, SGX_PAGE, MADV_DONTNEED));
	}
	return vmpl_switches() - before;
}

CASE(a_process_that_stays_outside_stops_paying_for_its_flushes)
{
	struct enclave *e = load("probe");

	run(e, READ, heap_of(e));
	COMPARE(switches_for_flushes(1000), <, 100);
}
