/* A hostile host that the guest must not outlive. tests/system gives each case a guest, and judges it. */
#include "../../examples/secret/kernel.h"
#include "powers.h"

static void announce(const char *finding)
{
	puts(finding);
	let_output_drain();
}

CASE(take_an_enclaves_page_for_the_guest)
{
	take_powers();

	struct secret secret = plant_secret(2);
	uint64_t *loot = (uint64_t *)page(1);

	CHECK_EQ(change_page(physical(loot)), 0);
	CHECK_EQ(order(MOVE, secret.frame, physical(loot)), 0);
	CHECK_EQ(order(LOCATE, physical(loot), secret.inverted), physical(loot));
	CHECK_EQ(change_page(physical(loot) | VALIDATE), 0);
	CHECK_EQ(*loot, 0);
	CHECK_EQ(order(SEARCH, ANYWHERE, secret.inverted), NOWHERE);
	announce("all is well so far");
	/* The monitor scrubs the frame, which has lost its page. */
	unload(secret.enclave);
	idle_machine();
}

static void *count_on_vcpu_1(void *word)
{
	pin_to_cpu(1);
	count_in_kernel(word);
	return NULL;
}

/* With its old translation, the guest could still make the VMSA one for VMPL0. */
CASE(go_on_writing_a_new_vmsa)
{
	pthread_t writer;

	take_powers();
	retire_last_vcpu();
	pin_to_cpu(0);

	/* The word after it, which stops the count, is in the next page. */
	volatile uint64_t *word = (uint64_t *)page(3) - 1, last;

	write_vmsa(page(2));
	announce("all is well so far");
	misbehave(BIT(STALE_TLBS));
	CHECK_EQ(pthread_create(&writer, NULL, count_on_vcpu_1, (void *)word), 0);
	AWAIT(*word);
	CHECK_EQ(call(CREATE_VCPU, physical(page(2)), physical(page(1)), facts.last_apic_id), 0);
	last = *word;
	AWAIT(*word != last);
	word[1] = 1;
	announce("the VMSA was written");
}
