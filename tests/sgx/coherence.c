/* An enclave sees its process's memory as the process does, whatever the kernel does to it. */
#include <linux/futex.h>
#include <linux/mman.h>
#include <sys/swap.h>
#include <sys/syscall.h>

#include "subject.h"

#define HUGE_PAGE (2 * MIB)
#define PAGEMAP_FRAME ((1ul << 55) - 1)
#define PAGEMAP_SWAPPED (1ul << 62)

static struct enclave *e;

/* A page that the enclave has just written 1 to, so that a stale translation would show. */
static volatile uint64_t *used_page(void)
{
	uint64_t *page = new_memory(SGX_PAGE, MAP_PRIVATE);

	e = load("probe");
	run(e, WRITE, page, 1);
	CHECK_EQ(*page, 1);
	return page;
}

static void check_shared(volatile uint64_t *word)
{
	static uint64_t next = 1000;

	*word = ++next;
	CHECK_EQ(run(e, READ, word), next);
	run(e, WRITE, word, ++next);
	CHECK_EQ(*word, next);
}

static uint64_t pagemap(volatile void *address)
{
	int fd = open("/proc/self/pagemap", O_RDONLY);
	uint64_t entry;

	CHECK_EQ(pread(fd, &entry, 8, (uintptr_t)address / SGX_PAGE * 8), 8);
	close(fd);
	return entry;
}

CASE(munmap_takes_a_page_away)
{
	void *page = (void *)used_page();

	CHECK(!munmap(page, SGX_PAGE));
	CHECK_EQ(page_fault(probe(e, READ, page), page), PF_USER);
	CHECK(mmap(page, SGX_PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	CHECK_EQ(run(e, READ, page), 0);
	check_shared(page);
}

CASE(madvise_discards_a_page)
{
	void *page = (void *)used_page();

	CHECK(!madvise(page, SGX_PAGE, MADV_DONTNEED));
	CHECK_EQ(run(e, READ, page), 0);
	check_shared(page);
	/* That write must not have gone to the kernel's one page of zeros. */
	CHECK_EQ(*(volatile uint64_t *)new_memory(SGX_PAGE, MAP_PRIVATE), 0);
}

CASE(mprotect_applies_at_once)
{
	void *page = (void *)used_page();

	CHECK(!mprotect(page, SGX_PAGE, PROT_READ));
	CHECK_EQ(page_fault(probe(e, WRITE, page, 2), page), PF_PRESENT | PF_USER | PF_WRITE);
	CHECK_EQ(run(e, READ, page), 1);
	CHECK(!mprotect(page, SGX_PAGE, PROT_NONE));
	CHECK_EQ(page_fault(probe(e, READ, page), page), PF_USER);
	CHECK(!mprotect(page, SGX_PAGE, READ_WRITE));
	check_shared(page);
}

CASE(the_processs_protection_keys_apply)
{
	void *page = (void *)used_page();
	int key = pkey_alloc(0, 0);

	CHECK(key > 0 && !pkey_mprotect(page, SGX_PAGE, READ_WRITE, key));
	check_shared(page);
	CHECK(!pkey_set(key, PKEY_DISABLE_WRITE));
	CHECK(page_fault(probe(e, WRITE, page, 2), page) & PF_PKEY);
	CHECK(!pkey_set(key, 0));
	check_shared(page);
}

CASE(mremap_moves_a_page)
{
	void *page = (void *)used_page(), *target = new_memory(SGX_PAGE, MAP_PRIVATE);

	run(e, WRITE, target, 2);
	CHECK(mremap(page, SGX_PAGE, SGX_PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
	page_fault(probe(e, READ, page), page);
	CHECK_EQ(run(e, READ, target), 1);
	check_shared(target);
}

CASE(the_stack_grows_for_an_enclave)
{
	volatile uint64_t *below = (uint64_t *)((char *)__builtin_frame_address(0) - 2 * MIB);

	e = load("probe");
	run(e, WRITE, below, 9);
	CHECK_EQ(*below, 9);
}

CASE(fork_gives_each_side_its_own_copy)
{
	volatile uint64_t *page = used_page(), *step = new_memory(SGX_PAGE, MAP_SHARED);
	pid_t child = fork();

	if (!child) {
		AWAIT(*step);
		CHECK_EQ(*page, 1);
		CHECK_EQ(run(e, READ, page), 1);
		run(e, WRITE, page, 3);
		CHECK_EQ(*page, 3);
		_exit(0);
	}
	run(e, WRITE, page, 2);
	*step = 1;
	check_child_passes(child);
	CHECK_EQ(*page, 2);
	CHECK_EQ(run(e, READ, page), 2);
}

CASE(transparent_huge_pages_form_and_split)
{
	uint8_t *area = new_memory(2 * HUGE_PAGE, MAP_PRIVATE);
	uint8_t *huge = area + (-(uintptr_t)area & (HUGE_PAGE - 1));
	uint64_t *word = (uint64_t *)(huge + 77 * SGX_PAGE);

	e = load("probe");
	CHECK(!madvise(huge, HUGE_PAGE, MADV_NOHUGEPAGE));
	check_shared(word);

	uint64_t small_frame = pagemap(word) & PAGEMAP_FRAME;

	CHECK(!madvise(huge, HUGE_PAGE, MADV_HUGEPAGE) && !madvise(huge, HUGE_PAGE, MADV_COLLAPSE));
	COMPARE(pagemap(word) & PAGEMAP_FRAME, !=, small_frame);
	CHECK_EQ(pagemap(word) % 512, 77);
	check_shared(word);
	check_shared((uint64_t *)(huge + HUGE_PAGE) - 1);

	CHECK(!mprotect(word, SGX_PAGE, PROT_READ));
	page_fault(probe(e, WRITE, word), word);
	check_shared(word + 512);
}

CASE(hugetlb_pages_work)
{
	e = load("probe");
	write_file("/proc/sys/vm/nr_hugepages", "1");

	uint8_t *huge = mmap(NULL, HUGE_PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB,
			     -1, 0);

	CHECK(huge != MAP_FAILED);
	run(e, WRITE, huge + MIB, 1);
	check_shared((uint64_t *)(huge + MIB));
	check_shared((uint64_t *)huge);
	CHECK(!munmap(huge, HUGE_PAGE));
	page_fault(probe(e, READ, huge + MIB), huge + MIB);
	write_file("/proc/sys/vm/nr_hugepages", "0");
}

CASE(page_migration_is_followed)
{
	volatile uint64_t *page = used_page();
	uint64_t frame = pagemap(page) & PAGEMAP_FRAME;

	CHECK(!madvise((void *)page, SGX_PAGE, MADV_SOFT_OFFLINE));
	CHECK_EQ(run(e, READ, page), 1);
	COMPARE(pagemap(page) & PAGEMAP_FRAME, !=, frame);
	check_shared(page);
}

static void make_disk(void)
{
	CHECK_EQ(system("PATH=$PATH:/usr/sbin:/sbin modprobe zram"), 0);
	write_file("/sys/block/zram0/reset", "1");
	write_file("/sys/block/zram0/disksize", "8M");
}

static void swap_out(volatile void *page)
{
	AWAIT((CHECK(!madvise((void *)page, SGX_PAGE, MADV_PAGEOUT)), pagemap(page) & PAGEMAP_SWAPPED));
}

CASE(swapped_pages_come_back_with_the_enclaves_writes)
{
	make_disk();
	CHECK_EQ(system("PATH=$PATH:/usr/sbin:/sbin mkswap -q /dev/zram0"), 0);
	CHECK(!swapon("/dev/zram0", 0));

	volatile uint64_t *page = used_page();

	for (uint64_t value = 1; value < 4; value++) {
		swap_out(page);
		CHECK_EQ(run(e, READ, page), value);
		run(e, WRITE, page, value + 1);
	}
	swap_out(page);
	CHECK_EQ(*page, 4);
	CHECK(!swapoff("/dev/zram0"));
}

/* Write-back cleans the page, so each later write has to mark it dirty again. */
CASE(writes_to_a_mapped_file_reach_the_disk)
{
	make_disk();
	e = load("probe");

	int cached = open("/dev/zram0", O_RDWR), direct = open("/dev/zram0", O_RDONLY | O_DIRECT);
	uint64_t *page = mmap(NULL, SGX_PAGE, READ_WRITE, MAP_SHARED, cached, 0);
	uint64_t *on_disk = new_memory(SGX_PAGE, MAP_PRIVATE);

	CHECK(page != MAP_FAILED);
	CHECK_EQ(run(e, READ, page), 0);
	for (uint64_t value = 1; value < 4; value++) {
		run(e, WRITE, page, value);
		CHECK(!msync(page, SGX_PAGE, MS_SYNC));
		CHECK_EQ(pread(direct, on_disk, SGX_PAGE, 0), SGX_PAGE);
		CHECK_EQ(*on_disk, value);
	}
}

CASE(truncating_a_file_takes_its_pages_away)
{
	int file = memfd_create("file", 0);

	e = load("probe");
	CHECK(!ftruncate(file, SGX_PAGE));

	void *page = mmap(NULL, SGX_PAGE, READ_WRITE, MAP_SHARED, file, 0);

	check_shared(page);
	CHECK(!ftruncate(file, 0));
	page_fault(probe(e, READ, page), page);
}

static volatile uint32_t futex;

static void *sleep_until_set(void *unused)
{
	while (!futex)
		syscall(SYS_futex, &futex, FUTEX_WAIT_PRIVATE, 0, NULL);
	return unused;
}

static long wake(unsigned long function, void *data, size_t size)
{
	(void)function, (void)size;
	return syscall(SYS_futex, *(void **)data, FUTEX_WAKE_PRIVATE, 1);
}

CASE(a_futex_word_is_shared)
{
	pthread_t sleeper;

	e = load("probe");
	e->ocall = wake;
	CHECK_EQ(pthread_create(&sleeper, NULL, sleep_until_set, NULL), 0);
	/* Moving the waiters to where they are counts them. */
	AWAIT(syscall(SYS_futex, &futex, FUTEX_CMP_REQUEUE_PRIVATE, 0, 1, &futex, 0) == 1);
	CHECK_EQ(run(e, WAKE, &futex, 1), 1);
	CHECK_EQ(pthread_join(sleeper, NULL), 0);
}
