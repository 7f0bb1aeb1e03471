/*
 * The driver's migration ioctls, with both sessions in one guest and this program as the agent.
 * Needs a policy that lets the machine be its own peer, and an EPC of 8 MiB.
 */
#include <linux/sev-guest.h>
#include <poll.h>

#include "accounts.h"
#include "nestedsgx_migration.h"

#define CERTIFICATE_BYTES 0x4000
#define MIGRATING 0x80003006

static int device, source, destination, old_fd, new_fd;
static uint8_t message[NESTEDSGX_SNP_REPORT_BYTES + CERTIFICATE_BYTES];
static struct nestedsgx_step last_step;

/* Reads `input_bytes` of `input`, and writes to `message`. */
static int try_step(int fd, unsigned long command, void *input, size_t input_bytes, uint64_t value)
{
	last_step = (struct nestedsgx_step){ (uintptr_t)input, input_bytes, (uintptr_t)message,
					     sizeof(message), .value = value };
	return ioctl(fd, command, &last_step);
}

static int step(int fd, unsigned long command, size_t input_bytes, uint64_t value)
{
	int result = try_step(fd, command, message, input_bytes, value);

	if (result < 0)
		FAIL("step %#lx: %m, status %#x", command & 0xff, last_step.status);
	return result;
}

static void fetch_certificates(void *to)
{
	void *table = new_memory(CERTIFICATE_BYTES, MAP_PRIVATE);
	struct snp_ext_report_req request = { { .vmpl = 1 }, (uintptr_t)table, CERTIFICATE_BYTES };
	struct snp_report_resp response;
	struct snp_guest_request_ioctl call = { 1, (uintptr_t)&request, (uintptr_t)&response, { 0 } };

	CHECK(!ioctl(open("/dev/sev-guest", O_RDWR), SNP_GET_EXT_REPORT, &call));
	memcpy(to, table, CERTIFICATE_BYTES);
}

static void connect_sessions(void)
{
	uint8_t hellos[2][NESTEDSGX_HELLO_BYTES], reports[2][NESTEDSGX_SNP_REPORT_BYTES];
	int sides[2];

	device = open(NESTEDSGX_DEVICE, O_RDWR);
	for (int i = 0; i < 2; i++) {
		sides[i] = step(device, i ? NESTEDSGX_IOC_OPEN_DESTINATION : NESTEDSGX_IOC_OPEN_SOURCE, 0, 0);
		memcpy(hellos[i], message, sizeof(hellos[i]));
	}
	for (int i = 0; i < 2; i++) {
		CHECK(!try_step(sides[i], NESTEDSGX_IOC_ATTEST, hellos[!i], sizeof(hellos[i]), 0));
		memcpy(reports[i], message, sizeof(reports[i]));
	}
	fetch_certificates(message + NESTEDSGX_SNP_REPORT_BYTES);
	for (int i = 0; i < 2; i++) {
		memcpy(message, reports[!i], sizeof(reports[i]));
		step(sides[i], NESTEDSGX_IOC_VERIFY, sizeof(message), 0);
	}
	source = sides[0];
	destination = sides[1];
}

static void offer(struct enclave *e)
{
	connect_sessions();
	old_fd = ioctl(device, NESTEDSGX_IOC_OPEN_MAPPED,
		       &(struct nestedsgx_mapped){ getpid(), (uintptr_t)enclave_tcs(e, 0) });
	step(source, NESTEDSGX_IOC_OFFER, 0, old_fd);
	new_fd = step(destination, NESTEDSGX_IOC_ADOPT, NESTEDSGX_MANIFEST_BYTES, 0);
}

static void freeze(void)
{
	step(source, NESTEDSGX_IOC_FREEZE, 0, 0);
	step(destination, NESTEDSGX_IOC_PREPARE, NESTEDSGX_FROZEN_BYTES, 0);
}

/* Maps the new enclave over the old one, as a restore would. */
static void commit(struct enclave *e)
{
	close(e->fd);
	e->fd = new_fd;
	CHECK(!enclave_map(e));
	step(destination, NESTEDSGX_IOC_READY, 0, 0);
	step(source, NESTEDSGX_IOC_COMMIT, NESTEDSGX_TOKEN_BYTES, 0);
	step(destination, NESTEDSGX_IOC_START, NESTEDSGX_TOKEN_BYTES, 0);
}

static void hang_up(void)
{
	close(source);
	close(destination);
	close(old_fd);
}

/* Copies the pages in a range, and returns how many the source gave. */
static size_t send_pages(uint64_t offset, uint64_t end)
{
	static struct nestedsgx_sealed_page entries[NESTEDSGX_MAX_PAGES];
	static _Alignas(SGX_PAGE) uint8_t data[NESTEDSGX_MAX_PAGES][SGX_PAGE];
	struct nestedsgx_pages pages = { (uintptr_t)entries, (uintptr_t)data, .cursor = offset, .end = end };
	size_t sent = 0;

	while (pages.cursor < end) {
		pages.count = end - offset > SGX_PAGE ? NESTEDSGX_MAX_PAGES : 1;
		pages.flags = NESTEDSGX_PAGES_FROM_CURSOR;
		CHECK(!ioctl(old_fd, NESTEDSGX_IOC_EXPORT, &pages));
		pages.flags = 0;
		CHECK(!ioctl(new_fd, NESTEDSGX_IOC_IMPORT, &pages));
		for (size_t i = 0; i < pages.count; i++)
			sent += !entries[i].status;
	}
	return sent;
}

static struct nestedsgx_group learn(uint64_t number)
{
	struct nestedsgx_group group = { .group = number };

	CHECK(!ioctl(old_fd, NESTEDSGX_IOC_DESCRIBE, &group));
	CHECK(!ioctl(new_fd, NESTEDSGX_IOC_LEARN, &group));
	return group;
}

static struct nestedsgx_demands demands(void)
{
	struct nestedsgx_demands answer = { 0 };

	CHECK(!ioctl(new_fd, NESTEDSGX_IOC_DEMANDS, &answer));
	return answer;
}

static void learn_the_rest(void)
{
	while (demands().unlearned_groups)
		learn(demands().first_unlearned);
}

SLOW_CASE(a_running_thread_moves_and_only_written_pages_go_twice, 300)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = load("probe");
	struct visitor visitor;

	start_counting(&visitor, e, 1, HOLD_STATE);
	for (int trip = 1; trip <= 2; trip++) {
		offer(e);
		COMPARE(send_pages(0, e->secs.size), >, enclave_info(e).pages - 8);
		COMPARE(send_pages(0, e->secs.size), <, 8);
		run(e, WRITE, heap_of(e), trip);
		freeze();
		learn_the_rest();
		COMPARE(demands().missing_pages, >, 0);
		COMPARE(demands().missing_pages, <, 16);
		send_pages(0, e->secs.size);
		CHECK_EQ(demands().missing_pages, 0);
		commit(e);
		hang_up();

		uint64_t count = visitor.count;

		AWAIT(visitor.count != count);
		CHECK_EQ(run(e, READ, heap_of(e)), trip);
	}
	CHECK(value_of(end_visit(&visitor), __FILE__, __LINE__));
	CHECK_ERRNO(mprotect(heap_of(e), SGX_PAGE, PROT_READ | PROT_EXEC), EACCES);
	unload(e);
	check_all_returned(before);
}

static volatile bool finished;

static void *serve_demands(void *unused)
{
	struct pollfd wanted = { new_fd, POLLPRI, 0 };

	while (!finished) {
		if (poll(&wanted, 1, 100) <= 0)
			continue;

		struct nestedsgx_demands list = demands();

		for (__u64 *offset = list.offsets; offset < list.offsets + list.count; offset++) {
			if (*offset & NESTEDSGX_DEMAND_UNLEARNED)
				learn(*offset / SGX_PAGE / NESTEDSGX_GROUP_PAGES);
			else
				CHECK_EQ(send_pages(*offset, *offset + SGX_PAGE), 1);
		}
	}
	return unused;
}

SLOW_CASE(an_enclave_larger_than_the_epc_runs_on_demand_before_it_has_arrived, 600)
{
	struct enclave *e = load("measured");
	pthread_t server;

	for (uint64_t at = 0; at < 8; at++)
		run(e, WRITE, heap_of(e) + at * MIB, at + 1);
	COMPARE(enclave_info(e).evictions, >, 0);
	offer(e);
	freeze();
	commit(e);

	CHECK(!pthread_create(&server, NULL, serve_demands, NULL));
	for (uint64_t at = 0; at < 4; at++)
		CHECK_EQ(run(e, READ, heap_of(e) + at * MIB), at + 1);
	run(e, WRITE, heap_of(e), 9);
	finished = true;
	CHECK(!pthread_join(server, NULL));
	COMPARE(enclave_info(e).resident, <, 32);

	learn_the_rest();

	uint64_t switches = vmpl_switches();
	size_t sent = send_pages(0, e->secs.size);

	COMPARE(sent / ((vmpl_switches() - switches) / 2), >=, 256);
	CHECK_EQ(demands().missing_pages, 0);
	hang_up();
	CHECK(!ioctl(new_fd, NESTEDSGX_IOC_PREFETCH, &(struct nestedsgx_range){ 0, 6 * MIB }));
	COMPARE(enclave_info(e).resident, >, 5 * MIB / SGX_PAGE);
	for (uint64_t at = 0; at < 8; at++)
		CHECK_EQ(run(e, READ, heap_of(e) + at * MIB), at ? at + 1 : 9);
}

SLOW_CASE(a_sparse_enclave_is_learned_in_two_steps_and_can_grow, 300)
{
	struct enclave *e = load("sparse");
	uint8_t *far = e->base + e->secs.size / 2;

	offer(e);
	freeze();
	CHECK_EQ(learn(0).group, 0);
	CHECK_EQ(learn(1).group, e->secs.size / (2 * MIB) - 1);
	CHECK_EQ(demands().unlearned_groups, 0);
	commit(e);

	/* It may not move on while it still needs its source. */
	int first_source = source;

	connect_sessions();
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_OFFER, NULL, 0, new_fd), EREMOTEIO);
	CHECK_EQ(last_step.status, MIGRATING);
	send_pages(0, e->secs.size);
	close(first_source);

	CHECK(mmap(far, SGX_PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, e->fd, 0) == far);
	CHECK_EQ(run(e, PAGE_LEAF, EACCEPT, far, SGX_REG | SGX_R | SGX_W | SGX_PENDING), 0);
	CHECK_EQ(run(e, READ, far), 0);
}

SLOW_CASE(a_page_that_is_removed_before_it_arrives_is_not_waited_for, 300)
{
	struct enclave *e = load("probe");
	struct sgx_enclave_modify_types trim = { heap_of(e) - e->base, SGX_PAGE, SGX_TRIM >> 8, 0, 0 };
	struct sgx_enclave_remove_pages removal = { trim.offset, SGX_PAGE, 0 };

	CHECK(!ioctl(e->fd, SGX_IOC_ENCLAVE_MODIFY_TYPES, &trim));
	CHECK_EQ(run(e, PAGE_LEAF, EACCEPT, heap_of(e), SGX_TRIM | SGX_MODIFIED), 0);
	offer(e);
	freeze();
	commit(e);
	learn_the_rest();
	CHECK(!ioctl(new_fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &removal));
	send_pages(0, e->secs.size);
	CHECK_EQ(demands().missing_pages, 0);
}

CASE(closing_a_frozen_session_lets_the_source_run_on)
{
	struct enclave *e = load("probe");
	struct visitor visitor;

	start_counting(&visitor, e, 0, COUNT);
	offer(e);
	freeze();

	uint64_t count = visitor.count;

	usleep(200000);
	CHECK_EQ(visitor.count, count);
	hang_up();
	AWAIT(visitor.count != count);
	end_visit(&visitor);
}

/* Linux writes through /proc/PID/mem as it does for ptrace. */
CASE(a_debugger_can_run_code_at_the_start_of_an_offered_enclave_and_changes_nothing_in_it)
{
	static const uint8_t return_7[] = { 0xb8, 7, 0, 0, 0, 0xc3 };
	struct enclave *e = load("probe");
	const struct segment *text = e->image->segments;
	int memory = open("/proc/self/mem", O_RDWR);

	while (!(text->flags & SGX_X))
		text++;

	volatile uint8_t *code = e->base + text->offset;

	CHECK_ERRNO(pwrite(memory, return_7, sizeof(return_7), (off_t)code), EIO);
	CHECK_EQ(*code, 0xff);
	offer(e);
	CHECK_EQ(pwrite(memory, return_7, sizeof(return_7), (off_t)code), sizeof(return_7));
	CHECK_EQ(((int (*)(void))code)(), 7);
	CHECK(!memcmp(&(uint64_t){ run(e, READ, code) }, (uint8_t *)e->image + text->file_offset, 8));
	CHECK_ERRNO(pwrite(memory, return_7, 1, (off_t)code + 64), EIO);
	CHECK_ERRNO(pwrite(memory, return_7, 1, (off_t)heap_of(e)), EIO);
	hang_up();
	CHECK_EQ(*code, 0xff);
	CHECK_ERRNO(pwrite(memory, return_7, 1, (off_t)code), EIO);
}

CASE(no_policy_is_loaded_while_a_session_is_open)
{
	static struct nestedsgx_policy policy;

	connect_sessions();
	CHECK(!ioctl(device, NESTEDSGX_IOC_READ_POLICY, &policy));
	CHECK_ERRNO(ioctl(device, NESTEDSGX_IOC_LOAD_POLICY, &policy), EBUSY);
}

CASE(only_root_may_migrate_and_arguments_are_checked)
{
	struct enclave *e = load("probe");

	offer(e);
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_OFFER, NULL, 0, source), EINVAL);
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_COMMIT, message, 31, 0), EINVAL);
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_COMMIT, message, 32, 0), EREMOTEIO);
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_MEMBER, NULL, 0, 1), ENOENT);
	CHECK_ERRNO(ioctl(old_fd, NESTEDSGX_IOC_DEMANDS, &(struct nestedsgx_demands){ 0 }), EINVAL);

	/* A manifest that is sent again gives the same enclave. */
	step(source, NESTEDSGX_IOC_OFFER, 0, old_fd);

	struct enclave again = { .fd = step(destination, NESTEDSGX_IOC_ADOPT, NESTEDSGX_MANIFEST_BYTES, 0) };

	CHECK_EQ(enclave_info(&again).id, enclave_info(&(struct enclave){ .fd = new_fd }).id);

	CHECK(!setuid(1000));
	CHECK_ERRNO(try_step(device, NESTEDSGX_IOC_OPEN_SOURCE, NULL, 0, 0), EPERM);
	CHECK_ERRNO(try_step(source, NESTEDSGX_IOC_FREEZE, NULL, 0, 0), EPERM);
	CHECK_ERRNO(ioctl(old_fd, NESTEDSGX_IOC_EXPORT, &(struct nestedsgx_pages){ 0 }), EPERM);
}
