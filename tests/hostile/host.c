/* A hostile host that the guest outlives. Needs three vCPUs, and retires the last. */
#include <openssl/sha.h>

#include "powers.h"

CASE(results_are_right_whatever_the_host_resumes_signals_or_replies)
{
	const enum attack attacks[] = { RESUME_VMPL0, RESUME_GUEST, FORGE_INTERRUPTS, SCRAMBLE_REPLIES };
	uint64_t before[LENGTH(attacks)], all = 0;
	uint32_t sum = 0;

	take_powers();

	struct secret secret = plant_secret(2);
	struct enclave *e = secret.enclave;
	uint64_t eenters = enclave_info(e).eenters;

	for (size_t i = 0; i < LENGTH(attacks); i++) {
		before[i] = acts(attacks[i]);
		all |= BIT(attacks[i]);
	}
	misbehave(all);
	for (uint32_t turn = 1; turn <= 30; turn++) {
		run(e, ADD, &sum, 1);
		CHECK_EQ(sum, turn);
		check_computation(e);
		/* Run a second time, the first would fail. */
		CHECK_EQ(change_page(physical(page(1))), 0);
		CHECK_EQ(change_page(physical(page(1)) | VALIDATE), 0);
	}
	misbehave(0);
	CHECK_EQ(enclave_info(e).eenters - eenters, 60);
	for (size_t i = 0; i < LENGTH(attacks); i++) {
		printf("attack %d: %lu acts\n", attacks[i], acts(attacks[i]) - before[i]);
		COMPARE(acts(attacks[i]) - before[i], >=, 30);
	}
	check_secret_kept(&secret);
}

/* coconut-svsm/svsm#471. Some come as the timer is armed, after the firmware's first look. */
CASE(an_event_that_came_with_interrupts_off_is_taken_before_an_enclave_runs)
{
	take_powers();

	struct enclave *e = load("probe");
	uint64_t before = acts(FORGE_INTERRUPTS);

	misbehave(BIT(FORGE_INTERRUPTS));
	while (acts(FORGE_INTERRUPTS) < before + 200)
		run(e, READ, heap_of(e));
	misbehave(0);
	CHECK_EQ(breaches(), 0);
}

/* Whether the firmware gave a report. One that it gives must be for this nonce. */
static bool attests(uint8_t nonce)
{
	enum { REPORT_DATA = 0x50, MANIFEST_BYTES = 72 };
	uint8_t *report = page(2), *manifest = page(3), hashed[1 + MANIFEST_BYTES] = { nonce }, digest[64];
	const uint64_t request[] = {
		physical(report), SGX_PAGE, physical(page(4)), 1, physical(manifest), SGX_PAGE, 0, 0,
	};
	uint32_t status;

	memcpy(page(1), request, sizeof(request));
	*page(4) = nonce;
	status = call(ATTEST_SERVICES, physical(page(1)));
	if (status == NSGX_STATUS_UNAVAILABLE)
		return false;
	CHECK_EQ(status, 0);
	memcpy(hashed + 1, manifest, MANIFEST_BYTES);
	CHECK(!memcmp(report + REPORT_DATA, SHA512(hashed, sizeof(hashed), digest), sizeof(digest)));
	return true;
}

/* coconut-svsm/svsm#69. The host answers each message wrongly five times. */
CASE(only_the_amd_sps_own_answer_counts_and_no_number_is_used_twice)
{
	int failures = 0;

	take_powers();

	uint64_t before = acts(REPLAY_MESSAGES);

	misbehave(BIT(REPLAY_MESSAGES));
	CHECK(!attests(1));
	while (!attests(2))
		COMPARE(++failures, <, 20);
	misbehave(0);
	CHECK_EQ(breaches(), 0);
	CHECK_EQ(acts(REPLAY_MESSAGES) - before, 2 * 6);
}

CASE(an_enclave_waits_while_another_page_lies_at_its_address)
{
	take_powers();

	struct secret secret = plant_secret(3);
	struct enclave *e = secret.enclave;
	uint8_t *heap = heap_of(e);
	struct visitor copier = { e, 1, COPY, .request = { OPERANDS(heap, heap + secret.offset, 8) } };
	struct nestedsgx_enclave_info before = enclave_info(e);

	CHECK_EQ(order(SWAP, secret.frame, 0), 0);
	start_visit(&copier);
	AWAIT(enclave_info(e).interrupts > before.interrupts + 20 || enclave_info(e).eexits != before.eexits);
	CHECK_EQ(enclave_info(e).eexits, before.eexits);
	CHECK_EQ(run(e, READ, heap), 0);
	CHECK_EQ(order(SWAP, secret.frame, 0), 0);
	CHECK_EQ(end_visit(&copier).faults, 0);
	secret.offset = 0;
	check_secret_kept(&secret);
}

/* Hidden memory is the firmware's and the EPC. The enclave's own copies end with it. */
CASE(a_key_leaves_no_copy_in_the_firmwares_memory)
{
	const struct sgx_key_request request = { .keyname = KEY_SEAL, .keyid = { 0x57 } };
	uint64_t key[2];

	take_powers();

	struct nestedsgx_machine_info before = idle_machine();
	struct enclave *e = load("probe");

	CHECK_EQ(run(e, GET_KEY, &request, key), 0);
	CHECK(order(SEARCH_HIDDEN, ANYWHERE, ~key[0]) != NOWHERE);
	unload(e);
	check_all_returned(before);
	CHECK_EQ(order(SEARCH_HIDDEN, ANYWHERE, ~key[0]), NOWHERE);
}

/* More than there are before and after the instructions of a rescind and a validation. */
#define MOMENTS 14

CASE(no_swap_between_two_instructions_gets_an_address_validated_twice)
{
	unsigned int next = 1, upset = 0;

	take_powers();
	for (int first = 0; first < MOMENTS; first++) {
		/* A swap for good, one that is soon undone, and one that is undone an instruction later. */
		for (uint64_t swaps = 1; swaps <= 5; swaps += 2) {
			uint64_t address = physical(page(next++));

			CHECK_EQ(order(AMBUSH, address, swaps << first), 0);
			upset += change_page(address) != 0;
			upset += change_page(address | VALIDATE) != 0;
			CHECK_EQ(order(AMBUSH, address, 0), 0);
			for (int side = 0; side < 2; side++) {
				change_page(address | VALIDATE);
				CHECK_EQ(order(SWAP, address, 0), 0);
			}
			if (breaches())
				FAIL("with swaps at the moments %#lx", swaps << first);
		}
	}
	printf("%u calls were upset\n", upset);
	COMPARE(upset, >=, MOMENTS);
}

CASE(a_page_that_the_host_moves_shows_nothing_at_its_new_address)
{
	const uint64_t mark = 0x6d6f766564;

	take_powers();
	/* Every choice among the four moments of a validation. */
	for (uint64_t swaps = 0; swaps < 16; swaps++) {
		uint64_t *from = (uint64_t *)page(1 + 2 * swaps), to = physical(from) + SGX_PAGE;
		uint32_t status;

		from[0] = from[511] = mark;
		CHECK_EQ(order(SEARCH, physical(from), ~mark), physical(from));
		CHECK_EQ(change_page(to), 0);
		CHECK_EQ(order(MOVE, physical(from), to), 0);
		CHECK_EQ(order(LOCATE, to, ~mark), to);
		CHECK_EQ(order(AMBUSH, to, swaps), 0);
		status = change_page(to | VALIDATE);
		CHECK(swaps || !status);
		CHECK_EQ(order(AMBUSH, to, 0), 0);
		for (int side = 0; side < 2; side++) {
			CHECK_EQ(order(SEARCH, to, ~mark), NOWHERE);
			CHECK_EQ(order(SWAP, to, 0), 0);
		}
		/* The old address has lost its page, which is an error for whoever names it. */
		CHECK_EQ(call(MONITOR(MACHINE_INFO), physical(from)), NSGX_STATUS_INVALID_ADDRESS);
	}
	CHECK_EQ(breaches(), 0);
}

/* It moves itself, so that whoever starts it never waits behind it. */
static void *count_on_vcpu_1(void *argument)
{
	struct visitor *v = argument;

	pin_to_cpu(1);
	v->request = ask(v->enclave, v->thread, v->function, v->request);
	return NULL;
}

/* The enclave's vCPU makes no exit, so nothing but the firmware's own INVLPGB empties its TLB. */
CASE(a_new_vmsa_leaves_an_enclave_that_gets_no_tick_no_ipi_and_no_flush)
{
	take_powers();
	retire_last_vcpu();
	pin_to_cpu(0);

	struct enclave *e = load("probe");
	uint64_t ticks = acts(WITHHOLD_TIMER), flushes = acts(STALE_TLBS), ipis = acts(DROP_IPIS);

	misbehave(BIT(WITHHOLD_TIMER) | BIT(DROP_IPIS) | BIT(STALE_TLBS));
	for (int round = 0; round < 2; round++) {
		uint8_t *vmsa = page(2 + round);
		volatile uint64_t *word = (uint64_t *)(vmsa + SGX_PAGE / 2);
		struct visitor writer = { e, 1, COUNT, .request = { OPERANDS(word, &writer.stop) } };
		uint64_t last;

		write_vmsa(vmsa);
		CHECK_EQ(pthread_create(&writer.id, NULL, count_on_vcpu_1, &writer), 0);
		/* The simulator's own last exit is at the guest's next tick. */
		for (int look = 0; look < 5; look++) {
			last = *word;
			AWAIT(*word != last && acts(WITHHOLD_TIMER) > ticks);
		}
		CHECK_EQ(call(CREATE_VCPU, physical(vmsa), physical(page(1)), facts.last_apic_id), 0);
		last = *word;
		CHECK_EQ(pthread_join(writer.id, NULL), 0);
		page_fault(writer.request, word);
		CHECK_EQ(*word, last);
	}
	check_computation(e);
	misbehave(0);
	COMPARE(acts(STALE_TLBS), >, flushes);
	/* The firmware sends none, so there is none to drop. */
	CHECK_EQ(acts(DROP_IPIS), ipis);
}
