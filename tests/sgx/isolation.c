/* What an enclave cannot reach, and who cannot reach an enclave. */
#include <cpuid.h>

#include "../firmware/addresses.h"
#include "subject.h"

#define SECRET 0x5ec2e75ec2e75ec2

CASE(the_process_reads_all_ones_and_its_writes_are_dropped)
{
	struct enclave *e = load("probe");
	volatile uint64_t *word = (uint64_t *)heap_of(e);

	run(e, WRITE, word, SECRET);
	CHECK_EQ(*word, -1);
	*word = 1;
	CHECK_EQ(*word, -1);
	CHECK_EQ(run(e, READ, word), SECRET);
}

CASE(a_system_call_cannot_copy_from_an_enclave)
{
	struct enclave *e = load("probe");
	uint64_t word = 0;
	int ends[2];

	run(e, WRITE, heap_of(e), SECRET);
	CHECK(!pipe(ends));
	if (write(ends[1], heap_of(e), 8) < 0) {
		CHECK_EQ(errno, EFAULT);
	} else {
		CHECK_EQ(read(ends[0], &word, 8), 8);
		CHECK_EQ(word, -1);
	}
}

CASE(an_enclave_cannot_reach_another)
{
	struct enclave *victim = load("probe"), *other = load("probe");

	run(victim, WRITE, heap_of(victim), SECRET);

	/* Intel faults or gives all ones, depending on the generation. */
	struct request answer = probe(other, READ, heap_of(victim));

	if (answer.faults)
		page_fault(answer, heap_of(victim));
	else
		CHECK_EQ(answer.value, -1);
	probe(other, WRITE, heap_of(victim), 1);
	CHECK_EQ(run(victim, READ, heap_of(victim)), SECRET);
}

CASE(the_process_cannot_put_its_own_page_inside_an_enclave)
{
	struct enclave *e = load("probe");
	uint64_t *page = (uint64_t *)heap_of(e);

	run(e, WRITE, page, SECRET);
	CHECK(mmap(page, SGX_PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
	*page = 7;
	page_fault(probe(e, READ, page), page);
	page_fault(probe(e, WRITE, page, SECRET), page);
	CHECK_EQ(*page, 7);
}

CASE(an_enclave_cannot_reach_its_tcs)
{
	struct enclave *e = load("probe");
	uint8_t *tcs = enclave_tcs(e, 0);

	CHECK_EQ(page_fault(probe(e, READ, tcs), tcs), PF_SGX | PF_PRESENT | PF_USER);
	CHECK_EQ(page_fault(probe(e, WRITE, tcs), tcs), PF_SGX | PF_PRESENT | PF_USER | PF_WRITE);
}

CASE(an_enclave_cannot_reach_the_upper_half)
{
	struct enclave *e = load("probe");

	/* The start of each top-level slot, and the firmware's load address within it. */
	for (uint64_t slot = 256; slot < 512; slot++) {
		uint64_t address = 0xffff000000000000 | slot << 39 | (slot & 1 ? 0 : OWN_SECRETS);

		page_fault(probe(e, slot & 2 ? READ : WRITE, address), address);
	}
	for (uint64_t address = OWN_SECRETS; address < OWN_SECRETS + 8 * MIB; address += MIB) {
		page_fault(probe(e, READ, address), address);
		page_fault(probe(e, READ, -2048 * MIB + address), -2048 * MIB + address);
		page_fault(probe(e, READ, -(1ul << 47) + address), -(1ul << 47) + address);
	}
}

static void check_unreachable(struct enclave *e, uint64_t physical)
{
	int memory = open("/dev/mem", O_RDWR);
	void *page = mmap(NULL, SGX_PAGE, READ_WRITE, MAP_SHARED, memory, physical);

	CHECK(page != MAP_FAILED);
	page_fault(probe(e, READ, page), page);
	page_fault(probe(e, WRITE, page), page);
}

/* An enclave runs at VMPL0, where the RMP allows everything: only the monitor's check stops this. */
CASE(root_cannot_lend_an_enclave_the_epc_or_the_firmware)
{
	struct enclave *e = load("probe");
	unsigned int low, high, ecx, edx;

	__cpuid_count(0x12, 2, low, high, ecx, edx);
	check_unreachable(e, (uint64_t)(high & 0xfffff) << 32 | (low & ~0xfffu));
	check_unreachable(e, OWN_SECRETS);
}

static uint64_t outside(void)
{
	return 1;
}

CASE(an_enclave_cannot_run_code_outside_itself)
{
	struct enclave *e = load("probe");

	run(e, READ, outside);

	struct request answer = probe(e, CALL, outside);

	CHECK_EQ(answer.exitinfo & 0xff, VECTOR_GP);
	CHECK_EQ(answer.value, 0);
}

CASE(an_enclave_cannot_run_its_data)
{
	struct enclave *e = load("probe");

	run(e, WRITE, heap_of(e), 0xc3);
	CHECK_EQ(page_fault(probe(e, CALL, heap_of(e)), heap_of(e)), PF_PRESENT | PF_USER | PF_FETCH);
}

CASE(access_needs_the_mapping_as_well_as_the_epcm)
{
	struct enclave *e = load("probe");
	uint8_t *page = heap_of(e);

	run(e, WRITE, page, 1);
	CHECK(!mprotect(page, SGX_PAGE, PROT_READ));
	CHECK_EQ(page_fault(probe(e, WRITE, page, 2), page), PF_PRESENT | PF_USER | PF_WRITE);
	CHECK_EQ(run(e, READ, page), 1);
	CHECK(!munmap(page, SGX_PAGE));
	CHECK_EQ(page_fault(probe(e, READ, page), page), PF_USER);
	CHECK(mmap(page, SGX_PAGE, READ_WRITE, MAP_SHARED | MAP_FIXED, e->fd, 0) == page);
	CHECK_EQ(run(e, READ, page), 1);
}

CASE(the_kit_refuses_pointers_into_the_enclave)
{
	struct enclave *e = load("probe");

	CHECK_EQ(enclave_call(e, 0, READ, heap_of(e)), -1);
	CHECK_EQ(enclave_call(e, 0, READ, e->base - 8), -1);
	CHECK_EQ(enclave_call(e, 0, READ, (void *)-8), -1);
}
