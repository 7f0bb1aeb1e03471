/* Enclaves that do not fit. Needs an EPC of at most 8 MiB. */
#include <sys/resource.h>
#include <sys/stat.h>

#include "accounts.h"
#include "enclave_pkey.h"

#define PARAMETERS "/sys/module/nestedsgx/parameters/"
#define CGROUP "/sys/fs/cgroup/limited"

static void check_sum(struct enclave *e, size_t size)
{
	uint64_t *native = new_memory(size, MAP_PRIVATE);

	CHECK_EQ(run(e, CHECKSUM, 0, size), checksum(native, size, 0, NULL));
	munmap(native, size);
}

SLOW_CASE(four_times_the_epc_gives_the_native_checksum, 600)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = load("large");

	COMPARE(e->image->heap_size, >=, 4 * before.epc_pages * SGX_PAGE);
	check_sum(e, e->image->heap_size);
	COMPARE(enclave_info(e).evictions, >=, 3 * before.epc_pages);
	unload(e);
	check_all_returned(before);
}

/* Fills the EPC with other pages until none of the enclave's is left there. */
static void evict(struct enclave *e)
{
	int fillers[64];
	size_t used = 0;
	uint64_t count;

	while (enclave_info(e).resident) {
		COMPARE(used, <, LENGTH(fillers));
		fillers[used] = create_empty(MIB);
		CHECK(!add_zeros(fillers[used++], 0, MIB, &count));
	}
	while (used)
		close(fillers[--used]);
}

static long evict_during_ocall(unsigned long enclave, void *data, size_t size)
{
	(void)data, (void)size;
	evict((struct enclave *)enclave);
	return 1;
}

SLOW_CASE(an_evicted_tcs_and_ssa_are_no_fault_on_entry, 300)
{
	struct enclave *e = load("probe");

	run(e, WRITE, heap_of(e), 5);
	evict(e);
	CHECK_EQ(run(e, READ, heap_of(e)), 5);
	e->ocall = evict_during_ocall;
	CHECK_EQ(run(e, ECHO_OCALL, e, 2), 3);
}

SLOW_CASE(a_protection_key_outlasts_eviction, 300)
{
	struct enclave *e = load("probe");

	CHECK_EQ(run(e, LEAF, ENCLAVE_PKEY_ENABLE), 0);

	long key = run(e, LEAF, ENCLAVE_PKEY_ALLOC, ENCLAVE_PKEY_DISABLE_ACCESS);

	CHECK_EQ(run(e, LEAF, ENCLAVE_PKEY_MPROTECT, heap_of(e), SGX_PAGE, key), 0);
	evict(e);
	CHECK(page_fault(probe(e, READ, heap_of(e)), heap_of(e)) & PF_PKEY);
}

SLOW_CASE(a_debugger_reads_an_evicted_page, 300)
{
	struct enclave *e = open_image("probe");
	uint64_t word;

	e->secs.attributes.flags |= SGX_DEBUG;
	enclave_start(e);
	run(e, WRITE, heap_of(e), 5);
	evict(e);
	CHECK_EQ(pread(open("/proc/self/mem", O_RDONLY), &word, 8, (off_t)heap_of(e)), 8);
	CHECK_EQ(word, 5);
}

/* A child, limited to 2 MiB, works on more than the EPC holds. Returns whether all went well. */
static bool stays_within_limit(void (*enter_limit)(void))
{
	struct enclave *neighbour = load("probe");
	pid_t child = fork();
	int status;

	if (!child) {
		enter_limit();

		struct enclave *e = load("measured");

		check_sum(e, 4 * MIB);
		COMPARE(enclave_info(e).pages, >, machine_info().epc_pages);
		COMPARE(enclave_info(e).resident, <=, 2 * MIB / SGX_PAGE);
		CHECK_EQ(enclave_info(neighbour).evictions, 0);
		_exit(0);
	}
	return waitpid(child, &status, 0) == child && !status;
}

static void limit_process(void)
{
	write_file(PARAMETERS "process_limit", "2M");
}

SLOW_CASE(a_process_over_its_limit_pages_and_spares_its_neighbours, 300)
{
	bool stayed = stays_within_limit(limit_process);

	write_file(PARAMETERS "process_limit", "0");
	CHECK(stayed);
}

static void limit_cgroup(void)
{
	CHECK(!mkdir(CGROUP, 0755));
	write_file(PARAMETERS "cgroup_limits", "/limited 2M");
	write_file(CGROUP "/cgroup.procs", "0");
}

SLOW_CASE(so_does_a_cgroup, 300)
{
	CHECK(stays_within_limit(limit_cgroup));
}

SLOW_CASE(a_very_large_load_can_be_killed_and_leaves_nothing, 300)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave huge = { .fd = create_empty(64ul << 30) };
	pid_t child = fork();
	uint64_t count;
	int status;

	if (!child)
		_exit(add_zeros(huge.fd, 0, 64ul << 30, &count) ? errno : 0);
	AWAIT(machine_info().epc_free < before.epc_pages / 2);
	sleep(1);
	CHECK(!kill(child, SIGKILL));
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK(status == SIGKILL || status == W_EXITCODE(ENOMEM, 0));
	COMPARE(enclave_info(&huge).pages, <, (64ul << 30) / SGX_PAGE);
	close(huge.fd);
	check_all_returned(before);
	CHECK_EQ(bare(load("bare"), BARE_ECHO, 1).rsi, 2);
}

/* Runs `exhaust` in a child that keeps what it took, while two enclaves of ours go on working. */
static void check_unharmed_by(void (*exhaust)(void))
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *idle = load("probe"), *busy = load("probe");
	struct visitor visitor;
	int status;

	run(idle, WRITE, heap_of(idle), 5);

	pid_t child = fork();

	if (!child) {
		raise(SIGSTOP);
		exhaust();
		raise(SIGSTOP);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
	start_counting(&visitor, busy, 0, HOLD_STATE);
	CHECK(!kill(child, SIGCONT));
	CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
	CHECK(WIFSTOPPED(status));

	CHECK_EQ(run(idle, READ, heap_of(idle)), 5);
	check_sum(idle, idle->image->heap_size);
	CHECK(value_of(end_visit(&visitor), __FILE__, __LINE__));

	CHECK(!kill(child, SIGCONT));
	check_child_passes(child);
	unload(idle);
	unload(busy);
	check_all_returned(before);
}

static void create_until_refused(void)
{
	int count = 0;

	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 100000, 100000 }));
	while (create_empty(MIB) >= 0)
		count++;
	CHECK_EQ(errno, ENOMEM);
	printf("%d enclaves, %llu EPC pages free\n", count, machine_info().epc_free);
}

SLOW_CASE(too_many_enclaves_give_enomem, 600)
{
	check_unharmed_by(create_until_refused);
}

/* Pages that are far apart cost the most tables. */
static void scatter_until_refused(void)
{
	const uint64_t size = 1ul << 40;
	uint64_t count, offset = 0;
	int fd = create_empty(size);

	while (!add_zeros(fd, offset, SGX_PAGE, &count))
		offset += 32 * MIB;
	CHECK_EQ(errno, ENOMEM);
	printf("%lu pages, %llu pages of tables free\n", offset / (32 * MIB), machine_info().table_free);
}

SLOW_CASE(a_full_monitor_heap_gives_enomem, 600)
{
	check_unharmed_by(scatter_until_refused);
}
