/* The driver's reclaimer: its limits, its costs and where it keeps pages. */
#include <sys/stat.h>
#include <sys/swap.h>

#include "accounts.h"

#define PARAMETERS "/sys/module/nestedsgx/parameters/"
#define CGROUPS "/sys/fs/cgroup"

static int try_write(const char *path, const char *text)
{
	return write(open(path, O_WRONLY), text, strlen(text));
}

/* Moves this process to a new cgroup, with a memory controller, and makes that the directory. */
static void enter_cgroup(const char *name, const char *epc_limit)
{
	char line[64];

	write_file(CGROUPS "/cgroup.subtree_control", "+memory");
	CHECK(!chdir(CGROUPS) && !mkdir(name, 0755) && !chdir(name));
	write_file("cgroup.procs", "0");
	snprintf(line, sizeof(line), "/%s %s\n", name, epc_limit);
	write_file(PARAMETERS "cgroup_limits", line);
}

CASE(limits_are_checked_and_listed)
{
	const char *sizes[] = { "4K", "-1", "M", "1M2", "many", "\n" };
	char listed[4096] = "";

	for (size_t i = 0; i < LENGTH(sizes); i++)
		CHECK_ERRNO(try_write(PARAMETERS "process_limit", sizes[i]), EINVAL);
	CHECK_ERRNO(try_write(PARAMETERS "cgroup_limits", "1M"), EINVAL);
	CHECK_ERRNO(try_write(PARAMETERS "cgroup_limits", "/missing 1M"), ENOENT);
	enter_cgroup("two words", "1m\r");
	CHECK(read(open(PARAMETERS "cgroup_limits", O_RDONLY), listed, sizeof(listed) - 1) > 0);
	CHECK(strstr(listed, "/two words 1048576\n"));
}

SLOW_CASE(eight_threads_make_progress_in_the_least_limit, 600)
{
	const size_t share = MIB / 8;
	struct visitor visitors[8];
	struct enclave *e = open_image("crowd");

	enter_cgroup("least", "256K");
	enclave_start(e);
	for (size_t i = 0; i < LENGTH(visitors); i++) {
		visitors[i] = (struct visitor){ e, i, CHECKSUM, .request = { OPERANDS(i * share, share) } };
		start_visit(&visitors[i]);
	}
	for (size_t i = 0; i < LENGTH(visitors); i++)
		CHECK_EQ(value_of(end_visit(&visitors[i]), __FILE__, __LINE__),
			 checksum(new_memory(share, MAP_PRIVATE), share, i * share, NULL));
	COMPARE(enclave_info(e).resident, <=, 64);
}

SLOW_CASE(a_sequential_reader_faults_once_for_many_pages, 300)
{
	struct enclave *e = open_image("measured");

	enter_cgroup("sequential", "2M");
	enclave_start(e);
	run(e, CHECKSUM, 0, 8 * MIB);
	COMPARE(enclave_info(e).evictions, >, 2 * 8 * MIB / SGX_PAGE);
	COMPARE(enclave_info(e).page_faults, <, 2 * 8 * MIB / SGX_PAGE / 16);
}

SLOW_CASE(an_idle_enclave_gives_way_to_one_that_keeps_growing, 300)
{
	struct enclave *idle = load("probe");
	int fd = create_empty(1ul << 30);
	uint64_t count;

	for (uint64_t offset = 0; offset < 4 * machine_info().epc_pages * SGX_PAGE; offset += MIB)
		CHECK(!add_zeros(fd, offset, MIB, &count));
	CHECK_EQ(enclave_info(idle).resident, 0);
}

SLOW_CASE(a_load_beyond_its_cgroups_memory_gives_enomem, 300)
{
	uint64_t count;

	enter_cgroup("poor", "1M");
	write_file("memory.max", "8M");

	int fd = create_empty(1ul << 30);

	/* A process in a full cgroup is killed for its own next page, whatever filled it. */
	write_file(CGROUPS "/cgroup.procs", "0");
	CHECK_ERRNO(add_zeros(fd, 0, 1ul << 30, &count), ENOMEM);
	COMPARE(count, >, 2 * MIB);
	COMPARE(count, <, 10 * MIB);
}

#define DISK "/dev/shm/swap"
#define DISK_SIZE (16 * MIB)
/* Far from the pages in use, whose faults would read it ahead. */
#define MARK(e) (heap_of(e) + 6 * MIB)

/* Works on an enclave until the page at MARK is on a swap disk, which DISK holds. */
static struct enclave *swapped_enclave(const char *cgroup)
{
	CHECK_EQ(system("PATH=$PATH:/usr/sbin:/sbin; modprobe loop && truncate -s 16M " DISK
			" && mkswap -q " DISK " 2>/dev/null && losetup /dev/loop0 " DISK), 0);
	CHECK(!swapon("/dev/loop0", 0));

	/* The cgroup will hold the enclave's pages alone, so that nothing else is swapped. */
	struct enclave *e = open_image("measured");

	enter_cgroup(cgroup, "1M");
	CHECK(!enclave_create(e));
	write_file(CGROUPS "/cgroup.procs", "0");
	CHECK(!enclave_add_pages(e) && !enclave_init(e) && !enclave_map(e));

	run(e, WRITE, MARK(e), 5);
	run(e, CHECKSUM, MIB, 3 * MIB);
	run(e, READ, heap_of(e) + MIB);
	AWAIT((try_write("memory.reclaim", "8M"),
	       !system("test $(grep -cE '^(shmem|swapcached) 0$' memory.stat) = 2")));
	return e;
}

static void remove_swap(struct enclave *e)
{
	unload(e);
	CHECK(!swapoff("/dev/loop0"));
	CHECK_EQ(system("PATH=$PATH:/usr/sbin:/sbin; losetup -d /dev/loop0 && rm " DISK), 0);
}

SLOW_CASE(evicted_pages_come_back_from_swap, 300)
{
	struct enclave *e = swapped_enclave("swapped");

	CHECK_EQ(system("test $(cat memory.swap.current) -gt 4000000"), 0);
	CHECK_EQ(run(e, READ, MARK(e)), 5);
	remove_swap(e);
}

SLOW_CASE(a_page_damaged_on_the_swap_disk_is_refused_and_logged, 300)
{
	struct enclave *e = swapped_enclave("damaged");
	uint8_t *disk = mmap(NULL, DISK_SIZE, READ_WRITE, MAP_SHARED, open(DISK, O_RDWR), 0);
	struct request request = { OPERANDS(MARK(e)) };
	long result;

	CHECK(disk != MAP_FAILED);
	for (size_t at = SGX_PAGE; at < DISK_SIZE; at += SGX_PAGE)
		disk[at] ^= 1;

	/* The fault goes to the enclave's handler, unless that needs a lost page too. */
	CHECK(enclave_try_call(e, 0, READ, &request, &result) || request.faults);
	CHECK_EQ(system("dmesg | grep -q 'nestedsgx: enclave .* was altered or replayed'"), 0);
	remove_swap(e);
}
