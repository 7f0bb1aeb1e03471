/* Many enclaves, and large ones. Needs an EPC of more than 1 GiB. */
#include <sys/resource.h>
#include <time.h>

#include "accounts.h"

#define ENCLAVES 500

static pthread_barrier_t all_inside;

static long wait_for_the_others(unsigned long function, void *data, size_t size)
{
	(void)data, (void)size;
	pthread_barrier_wait(&all_inside);
	return function;
}

SLOW_CASE(five_hundred_enclaves_are_in_a_call_at_once, 900)
{
	static struct visitor visitors[ENCLAVES];
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *model = open_image("small");

	CHECK_EQ(pthread_barrier_init(&all_inside, NULL, ENCLAVES + 1), 0);
	model->ocall = wait_for_the_others;
	for (int i = 0; i < ENCLAVES; i++) {
		struct enclave *e = memcpy(malloc(sizeof(*e)), model, sizeof(*e));

		enclave_start(e);
		visitors[i] = (struct visitor){ e, 0, ECHO_OCALL, .request = { OPERANDS(i, 1000 * i) } };
		start_visit(&visitors[i]);
	}
	CHECK_EQ(machine_info().enclaves, ENCLAVES);
	pthread_barrier_wait(&all_inside);
	for (int i = 0; i < ENCLAVES; i++) {
		struct enclave *e = visitors[i].enclave;

		CHECK_EQ(end_visit(&visitors[i]).value, 1001 * i);
		CHECK(!munmap(e->base, e->image->size) && !close(e->fd));
	}
	check_all_returned(before);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* The monitor's bytes for each MiB of an enclave that has been used from end to end. */
static uint64_t overhead(const char *name)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = open_image(name);
	uint64_t mib = e->image->heap_size / MIB, switches = vmpl_switches();
	double start = now();

	enclave_start(e);

	double seconds = now() - start;

	switches = vmpl_switches() - switches;
	for (uint64_t i = 0; i < mib; i += 2)
		CHECK_EQ(run(e, READ, heap_of(e) + i * MIB), 0);

	uint64_t bytes = (before.table_free - machine_info().table_free) * SGX_PAGE;

	printf("%4lu MiB: %5.1f ms, %.2f round trips and %lu bytes of monitor memory for each MiB\n", mib,
	       1000 * seconds / mib, switches / 2.0 / mib, bytes / mib);
	CHECK_EQ(enclave_info(e).evictions, 0);
	unload(e);
	check_all_returned(before);
	return bytes / mib;
}

SLOW_CASE(monitor_memory_grows_linearly_to_1_gib, 900)
{
	uint64_t small = overhead("heap-100M"), large = overhead("heap-1G");

	COMPARE(large, >, 0);
	COMPARE(large, <=, small);
}

SLOW_CASE(a_load_page_by_page_takes_a_round_trip_for_each_mib, 900)
{
	const uint64_t mib = 256;
	struct sgx_secinfo secinfo = { .flags = SGX_REG | SGX_R | SGX_W };
	struct enclave e = { .fd = create_empty(mib * MIB) };
	uint64_t switches = vmpl_switches();
	double start = now();

	add_page_by_page(e.fd, (struct sgx_enclave_add_pages){ .length = mib * MIB,
							       .secinfo = (uintptr_t)&secinfo });
	CHECK_EQ(enclave_info(&e).pages, mib * MIB / SGX_PAGE);

	uint64_t round_trips = (vmpl_switches() - switches) / 2;

	printf("%lu MiB page by page: %.2f s and %lu round trips\n", mib, now() - start, round_trips);
	/* Linux makes some of its own, when it first uses memory. */
	COMPARE(round_trips, <=, mib + mib / 4);
}
