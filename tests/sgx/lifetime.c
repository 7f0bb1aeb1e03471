/* However an enclave ends, all its memory comes back. */
#include "accounts.h"
#include "growth.h"

SLOW_CASE(a_thousand_enclaves_return_every_page, 600)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *model = open_image("bare");

	for (int i = 0; i < 1000; i++) {
		struct enclave e = *model;

		enclave_start(&e);
		CHECK_EQ(bare(&e, BARE_ECHO, i).rsi, i + 1);
		CHECK(!munmap(e.base, e.image->size) && !close(e.fd));
	}
	check_all_returned(before);
}

CASE(so_does_killing_a_process_in_the_middle_of_a_call)
{
	struct nestedsgx_machine_info before = idle_machine();
	volatile uint64_t *count = new_memory(SGX_PAGE, MAP_SHARED), never = 0;

	for (int round = 0; round < 5; round++) {
		int status;

		*count = 0;

		pid_t child = fork();

		if (!child)
			_exit(run(load("probe"), COUNT, count, &never));
		AWAIT(*count);
		COMPARE(machine_info().epc_free, <, before.epc_free);
		CHECK(!kill(child, SIGKILL));
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK_EQ(status, SIGKILL);
		check_all_returned(before);
	}
}

CASE(so_does_exec_while_another_thread_is_inside)
{
	struct nestedsgx_machine_info before = idle_machine();
	pid_t child = fork();

	if (!child) {
		struct visitor visitor;

		start_counting(&visitor, load("probe"), 0, COUNT);
		_exit(execlp("true", "true", NULL));
	}
	check_child_passes(child);
	check_all_returned(before);
}

static void *call_until_it_fails(void *visitor)
{
	struct visitor *v = visitor;
	long result;

	CHECK(enclave_try_call(v->enclave, 0, COUNT, &v->request, &result));
	return NULL;
}

/* The driver keeps a thread's look-up of the enclave for its next entry. This one has none. */
CASE(so_does_unmapping_it_while_another_thread_is_inside)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = load("probe");
	struct visitor v = { .enclave = e, .request = { OPERANDS(&v.count, &v.stop) } };

	CHECK_EQ(pthread_create(&v.id, NULL, call_until_it_fails, &v), 0);
	AWAIT(v.count);
	CHECK(!munmap(e->base, e->image->size) && !close(e->fd));
	CHECK_EQ(pthread_join(v.id, NULL), 0);
	check_all_returned(before);
}

CASE(so_does_an_enclave_that_was_never_initialised)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = open_image("probe");

	CHECK(!enclave_create(e) && !enclave_add_pages(e));
	unload(e);
	check_all_returned(before);
}

CASE(a_new_enclave_finds_nothing_of_an_old_one)
{
	for (int round = 0; round < 2; round++) {
		struct enclave *e = load("probe");
		uint8_t *pages = map_unused(e, 64 * SGX_PAGE, READ_WRITE);
		uint8_t seen[SGX_PAGE], zeros[SGX_PAGE] = { 0 };

		for (uint8_t *page = pages; page < pages + 64 * SGX_PAGE; page += SGX_PAGE) {
			CHECK_EQ(accept_page(e, page, NEW_PAGE), 0);
			run(e, COPY, seen, page, SGX_PAGE);
			CHECK(!memcmp(seen, zeros, SGX_PAGE));
			run(e, COPY, page, memset(seen, 0x5e, SGX_PAGE), SGX_PAGE);
		}
		unload(e);
	}
}

CASE(a_forked_child_calls_in_and_keeps_the_enclave_alive)
{
	struct nestedsgx_machine_info before = idle_machine();
	volatile uint64_t *parent_let_go = new_memory(SGX_PAGE, MAP_SHARED);
	struct enclave *e = load("probe");

	run(e, WRITE, heap_of(e), 5);

	pid_t child = fork();

	if (!child) {
		/* The mapping alone must hold it. */
		close(e->fd);
		AWAIT(*parent_let_go);
		CHECK_EQ(run(e, READ, heap_of(e)), 5);
		_exit(0);
	}
	unload(e);
	*parent_let_go = 1;
	check_child_passes(child);
	check_all_returned(before);
}

CASE(a_64_gib_range_costs_only_its_pages)
{
	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = load("sparse");
	uint64_t pages = enclave_info(e).pages;
	uint8_t *last = e->base + e->secs.size - SGX_PAGE;

	CHECK_EQ(e->secs.size, 64ul << 30);
	map_unused(e, e->secs.size - e->image->unused, READ_WRITE);
	CHECK_EQ(accept_page(e, last, NEW_PAGE), 0);
	run(e, WRITE, last, 5);
	CHECK_EQ(run(e, READ, last), 5);

	struct nestedsgx_machine_info now = machine_info();

	printf("%llu EPC pages and %llu pages of tables for %lu pages\n", before.epc_free - now.epc_free,
	       before.table_free - now.table_free, pages + 1);
	/* The new page, and the SECS. */
	COMPARE(before.epc_free - now.epc_free, <=, pages + 2);
	COMPARE(before.table_free - now.table_free, <=, 32);
}
