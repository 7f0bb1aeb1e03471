/* Measurement, EINIT, and the ways in which real loaders differ. */
#include <grp.h>
#include <sys/stat.h>

#include "accounts.h"

enum { INVALID_SIG_STRUCT = 1, INVALID_ATTRIBUTE = 2, INVALID_MEASUREMENT = 4, INVALID_SIGNATURE = 8 };

#define MMAP_MIN_ADDR 65536
#define NOBODY 65534

CASE(mrenclave_is_the_one_that_the_sgxs_crate_computes)
{
	const char *names[] = { "probe", "measured" };

	for (size_t i = 0; i < LENGTH(names); i++) {
		struct enclave *e = load(names[i]);
		struct sgx_report report;

		run(e, REPORT, &report);
		CHECK(!memcmp(report.mrenclave, e->image->sigstruct.enclavehash, 32));
		CHECK(!memcmp(enclave_info(e).mrenclave, report.mrenclave, 32));
		unload(e);
	}
}

static uint64_t einit_error(struct enclave *e)
{
	CHECK_ERRNO(enclave_init(e), EPERM);
	return enclave_info(e).einit_error;
}

static struct enclave *built(struct enclave *e)
{
	CHECK(!enclave_create(e) && !enclave_add_pages(e));
	return e;
}

CASE(one_changed_byte_in_a_measured_page_fails_einit)
{
	/* The first byte, the last of the code, and one in the TCS. */
	for (int i = 0; i < 3; i++) {
		struct enclave *e = open_image("bare");
		struct segment *s = &e->image->segments[i];

		while (i == 2 && s->flags != SGX_TCS)
			s++;

		const size_t places[] = { 0, s->size - 1, offsetof(struct sgx_tcs, oentry) };

		((uint8_t *)e->image)[s->file_offset + places[i]] ^= 1;
		CHECK_EQ(einit_error(built(e)), INVALID_MEASUREMENT);
	}
}

CASE(changed_permissions_fail_einit)
{
	struct enclave *e = open_image("bare");

	e->image->segments[0].flags |= SGX_W;
	CHECK_EQ(einit_error(built(e)), INVALID_MEASUREMENT);
}

CASE(one_changed_byte_in_the_sigstruct_fails_einit)
{
#define FIELD(name, error) { #name, offsetof(struct sgx_sigstruct, name), error }
	const struct {
		const char *name;
		size_t offset;
		uint64_t error;
	} changes[] = {
		FIELD(header[0], INVALID_SIG_STRUCT),	   FIELD(header[20], INVALID_SIGNATURE),
		FIELD(header[24], INVALID_SIG_STRUCT),	   FIELD(modulus[100], INVALID_SIGNATURE),
		FIELD(exponent, INVALID_SIG_STRUCT),	   FIELD(signature[0], INVALID_SIGNATURE),
		FIELD(enclavehash[31], INVALID_SIGNATURE), FIELD(isvprodid, INVALID_SIGNATURE),
		FIELD(isvsvn, INVALID_SIGNATURE),	   FIELD(reserved3[0], INVALID_SIG_STRUCT),
		FIELD(q1[0], INVALID_SIGNATURE),	   FIELD(q2[200], INVALID_SIGNATURE),
	};
	struct enclave *e = built(open_image("bare"));
	uint8_t *bytes = (uint8_t *)&e->image->sigstruct;

	for (size_t i = 0; i < LENGTH(changes); i++) {
		puts(changes[i].name);
		bytes[changes[i].offset] ^= 1;
		CHECK_EQ(einit_error(e), changes[i].error);
		bytes[changes[i].offset] ^= 1;
	}
	CHECK(!enclave_init(e));
}

CASE(the_host_cannot_make_a_production_enclave_debuggable)
{
	struct enclave *e = open_image("measured");

	e->secs.attributes.flags |= SGX_DEBUG;
	CHECK_EQ(einit_error(built(e)), INVALID_ATTRIBUTE);
}

static struct segment *heap_segment(struct enclave *e)
{
	struct segment *s = e->image->segments;

	while (s->offset != e->image->heap)
		s++;
	return s;
}

/* Adds the segments from `first` up to `end`. */
static void add_some(struct enclave *e, const struct segment *first, const struct segment *end)
{
	struct image *whole = e->image;
	struct image *part = memcpy(new_memory(e->image_bytes, MAP_PRIVATE), whole, e->image_bytes);

	part->segment_count = end - first;
	memcpy(part->segments, first, (end - first) * sizeof(*first));
	e->image = part;
	CHECK(!enclave_add_pages(e));
	e->image = whole;
}

/* Loads the enclave, but leaves its large, measured heap to `add_heap`. */
static void load_with(void (*add_heap)(int fd, struct sgx_enclave_add_pages))
{
	struct enclave *e = open_image("measured");
	struct segment *heap = heap_segment(e);
	struct sgx_secinfo secinfo = { .flags = heap->flags };
	void *zeros = memset(new_memory(heap->size, MAP_PRIVATE), 0, heap->size);

	CHECK(!enclave_create(e));
	add_some(e, e->image->segments, heap);
	add_heap(e->fd, (struct sgx_enclave_add_pages){ (uintptr_t)zeros, heap->offset, heap->size,
							(uintptr_t)&secinfo, SGX_PAGE_MEASURE, 0 });
	add_some(e, heap + 1, e->image->segments + e->image->segment_count);
	CHECK(!enclave_init(e));
}

static void add_and_count(int fd, struct sgx_enclave_add_pages add)
{
	/* This adds the pages that the driver has gathered so far, which are not to be counted. */
	enclave_info(&(struct enclave){ .fd = fd });

	uint64_t before = vmpl_switches();

	CHECK(!ioctl(fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add));

	uint64_t round_trips = (vmpl_switches() - before) / 2;

	printf("%llu pages in %lu round trips\n", add.count / SGX_PAGE, round_trips);
	CHECK_EQ(add.count, add.length);
	COMPARE(round_trips, >, 0);
	COMPARE(add.count / SGX_PAGE / round_trips, >=, 512);
}

CASE(a_round_trip_adds_and_measures_at_least_512_pages)
{
	load_with(add_and_count);
}

/* Each page passes through one buffer, so a copy that was taken too late would change MRENCLAVE. */
static struct enclave *built_page_by_page(const char *name)
{
	struct enclave *e = open_image(name);

	CHECK(!enclave_create(e));
	for (size_t i = 0; i < e->image->segment_count; i++) {
		struct segment *s = &e->image->segments[i];
		struct sgx_secinfo secinfo = { .flags = s->flags };
		uintptr_t source = s->file_offset ? (uintptr_t)e->image + s->file_offset : 0;

		add_page_by_page(e->fd, (struct sgx_enclave_add_pages){
			source, s->offset, s->size, (uintptr_t)&secinfo,
			s->measured ? SGX_PAGE_MEASURE : 0, 0 });
	}
	return e;
}

CASE(pages_that_come_one_by_one_share_round_trips_and_give_the_same_mrenclave)
{
	uint64_t before = vmpl_switches();
	struct enclave *e = built_page_by_page("measured");
	uint64_t round_trips = (vmpl_switches() - before) / 2;

	CHECK(!enclave_init(e) && !enclave_map(e));
	CHECK_EQ(run(e, READ, heap_of(e) + MIB), 0);
	COMPARE(enclave_info(e).pages / round_trips, >=, 64);
}

CASE(pages_that_wait_for_a_batch_are_counted_and_hide_no_error)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct sgx_secinfo data = { .flags = SGX_REG | SGX_R }, tcs = { .flags = SGX_TCS };
	void *ones = memset(new_memory(SGX_PAGE, MAP_PRIVATE), 0xff, SGX_PAGE);
	struct sgx_enclave_add_pages add = { (uintptr_t)ones, 3 * SGX_PAGE, SGX_PAGE, (uintptr_t)&data, 0, 0 };
	struct enclave e = { .fd = create_empty(MIB) };
	uint64_t count;

	add_page_by_page(e.fd, (struct sgx_enclave_add_pages){ .length = 4 * SGX_PAGE, .secinfo = add.secinfo });
	CHECK_EQ(machine_info().epc_free, before.epc_free - 4);
	CHECK_ERRNO(ioctl(e.fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add), EBUSY);
	add.offset += SGX_PAGE;
	add.src = SGX_PAGE;
	CHECK_ERRNO(ioctl(e.fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add), EFAULT);
	add.src = (uintptr_t)ones;
	add.secinfo = (uintptr_t)&tcs;
	CHECK_ERRNO(ioctl(e.fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add), EIO);
	CHECK_EQ(add.count, 0);

	CHECK(!add_zeros(e.fd, add.offset, SGX_PAGE, &count));
	CHECK_EQ(enclave_info(&e).resident, 5);
	CHECK(!add_zeros(e.fd, add.offset + SGX_PAGE, SGX_PAGE, &count));
	close(e.fd);
	check_all_returned(before);
}

CASE(a_loader_that_stops_halfway_gives_up_its_epc_and_loses_no_page)
{
	struct enclave *e = built_page_by_page("probe");
	uint64_t count;

	CHECK(!add_zeros(create_empty(1ul << 30), 0, 2 * machine_info().epc_pages * SGX_PAGE, &count));
	CHECK_EQ(enclave_info(e).resident, 0);
	CHECK(!enclave_init(e) && !enclave_map(e));
	CHECK_EQ(run(e, READ, heap_of(e)), 0);
}

static void ignore(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
}

static void add_under_signals(int fd, struct sgx_enclave_add_pages add)
{
	int calls = 0;

	on_signal(SIGALRM, ignore, 0);
	tick_every(3000);
	for (; add.length; calls++) {
		add.count = 0;
		if (ioctl(fd, SGX_IOC_ENCLAVE_ADD_PAGES, &add)) {
			CHECK_EQ(errno, EINTR);
			CHECK_EQ(add.count, 0);
		}
		add.src += add.count;
		add.offset += add.count;
		add.length -= add.count;
	}
	tick_every(0);
	COMPARE(calls, >, 1);
}

CASE(a_load_that_signals_interrupt_gives_the_same_mrenclave)
{
	load_with(add_under_signals);
}

static void become_nobody(size_t count, const gid_t *groups)
{
	CHECK(!setgroups(count, groups) && !setgid(NOBODY) && !setuid(NOBODY));
}

/* The guest's groups are the host's. Where that lacks one, do for the device what init would. */
static gid_t group_of(const char *device, const char *name, gid_t otherwise)
{
	struct group *group = getgrnam(name);
	gid_t id = group ? group->gr_gid : otherwise;
	struct stat file;

	if (!group)
		CHECK(!chown(device, 0, id) && !chmod(device, 0660));
	CHECK(!stat(device, &file));
	CHECK_EQ(file.st_mode & 0777, 0660);
	CHECK_EQ(file.st_gid, id);
	return id;
}

CASE(a_member_of_the_group_needs_no_root)
{
	struct enclave *e = open_image("bare");
	gid_t sgx = group_of("/dev/sgx_enclave", "sgx", 60001);

	COMPARE(group_of("/dev/sgx_provision", "sgx_prv", 60002), !=, sgx);
	become_nobody(1, &sgx);
	enclave_start(e);
	CHECK_EQ(bare(e, BARE_ECHO, 1).rsi, 2);
	CHECK_ERRNO(open("/dev/sgx_provision", O_RDONLY), EACCES);
}

CASE(other_users_cannot_open_the_devices)
{
	become_nobody(0, NULL);
	CHECK_ERRNO(open("/dev/sgx_enclave", O_RDWR), EACCES);
	CHECK_ERRNO(open(NESTEDSGX_DEVICE, O_RDWR), EACCES);
}

CASE(an_enclave_can_have_the_base_zero)
{
	struct enclave *e = open_image("low");
	struct sgx_enclave_create create = { (uintptr_t)&e->secs };
	struct segment *first = &e->image->segments[0];

	e->fd = open(e->device, O_RDWR);
	become_nobody(0, NULL);
	CHECK_ERRNO(mmap(NULL, SGX_PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, e->fd, 0), EPERM);
	CHECK(!ioctl(e->fd, SGX_IOC_ENCLAVE_CREATE, &create));
	CHECK(!enclave_add_pages(e) && !enclave_init(e));
	first->offset += MMAP_MIN_ADDR;
	first->size -= MMAP_MIN_ADDR;
	CHECK(!enclave_map(e));
	CHECK_EQ(bare(e, BARE_ECHO, 1).rsi, 2);
	COMPARE(bare(e, BARE_STEPS, 0).rdx, <, e->secs.size);
}
