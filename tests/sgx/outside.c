/* An enclave's mapping as its own process finds it. The driver steps over each write. */
#include <linux/sched.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/syscall.h>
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

/* What a newcomer read back after its write, or 0. */
static volatile uint64_t *read_back;

/* The new thread or process uses no stack: it writes, reads, reports and exits. */
static void *start_newcomer(void *arguments)
{
	long result = SYS_clone3;

	__asm__ volatile("syscall; test %%rax, %%rax; jnz 1f\n"
			 "movq $5, (%[target]); mov (%[target]), %%rax; mov %%rax, (%[report])\n"
			 "mov %[exit], %%eax; xor %%edi, %%edi; syscall; 1:"
			 : "+a"(result)
			 : "D"(arguments), "S"(sizeof(struct clone_args)), [target] "r"(target),
			   [report] "r"(read_back), [exit] "i"(SYS_exit)
			 : "rcx", "r11", "memory");
	COMPARE(result, >, 0);
	return NULL;
}

/* Whoever touches the page stalls until it is supplied. */
static void stall_at(int faults, void *page)
{
	struct uffdio_register range = { { (uintptr_t)page, SGX_PAGE }, UFFDIO_REGISTER_MODE_MISSING, 0 };

	CHECK(mmap(page, SGX_PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	CHECK(!ioctl(faults, UFFDIO_REGISTER, &range));
}

static void supply_later(int faults, void *page, void *content)
{
	struct uffdio_copy copy = { (uintptr_t)page, (uintptr_t)content, SGX_PAGE, 0, 0 };

	usleep(400000);
	CHECK(!ioctl(faults, UFFDIO_COPY, &copy));
}

/* A write begins while clone() is stalled, and is itself stalled until clone() has ended. */
static void check_newcomer(uint64_t flags)
{
	struct clone_args *content = new_memory(SGX_PAGE, MAP_PRIVATE);
	int faults = syscall(SYS_userfaultfd, O_NONBLOCK);
	uint8_t *heap = heap_of(load("probe")), *beyond = heap + SGX_PAGE;
	void *arguments = new_memory(SGX_PAGE, MAP_PRIVATE);
	pthread_t parent;

	target = (uint64_t *)heap;
	read_back = new_memory(SGX_PAGE, MAP_SHARED);
	content->flags = flags;
	CHECK(!ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	stall_at(faults, arguments);
	stall_at(faults, beyond);
	CHECK(!pthread_create(&parent, NULL, start_newcomer, arguments));
	CHECK_EQ(poll(&(struct pollfd){ faults, POLLIN, 0 }, 1, -1), 1);

	pid_t supplier = fork();

	if (!supplier) {
		supply_later(faults, arguments, content);
		supply_later(faults, beyond, content);
		_exit(0);
	}
	*(volatile uint64_t *)(beyond - 4) = 0;
	check_child_passes(supplier);
	AWAIT(*read_back);
	CHECK_EQ(*read_back, -1);
}

CASE(nor_does_a_thread_that_starts_during_the_write)
{
	check_newcomer(CLONE_VM | CLONE_SIGHAND | CLONE_THREAD);
}

CASE(nor_does_a_process_that_is_forked_during_the_write)
{
	check_newcomer(0);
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
