#include "stage.h"

#include "../../examples/secret/kernel.h"
#include "../firmware/addresses.h"

struct secret bystander;
uint64_t accomplice_tcs, accomplice_pages;

static _Thread_local unsigned short state[3];

void seed(uint64_t value)
{
	for (int i = 0; i < 3; i++)
		state[i] = value >> 16 * i;
}

static uint64_t random_word(void)
{
	return (uint64_t)jrand48(state) << 32 ^ (uint32_t)jrand48(state);
}

uint64_t below(uint64_t limit)
{
	return nrand48(state) % limit;
}

uint64_t any_number(void)
{
	return ONE_OF(0, 1, 2, below(64), SGX_PAGE, 1ul << below(64), (1ul << below(64)) - 1,
		      -below(2 * SGX_PAGE), random_word());
}

uint64_t foreign_page(void)
{
	static _Atomic uint64_t epc;

	if (!epc)
		epc = epc_address();
	/* The monitor's tables lie just below the EPC. */
	return ONE_OF(bystander.frame, bystander.frame, bystander.frame | facts.c_bit,
		      bystander.frame + (4ul << 40), epc + below(64) * SGX_PAGE,
		      epc - (1 + below(4096)) * SGX_PAGE, OWN_SECRETS, OWN_IMAGE, OWN_SHARED, FIRST_VMSA,
		      UEFI, 0xfee00000, -SGX_PAGE, (random_word() | 1ul << 46) & -SGX_PAGE);
}

bool is_foreign(uint64_t address)
{
	return address - facts.arena >= RAW_ARENA_BYTES;
}

uint64_t shifting_page(void)
{
	return physical(page(SHIFTING + below(4)));
}

uint64_t some_page(void)
{
	uint64_t steady = physical(page(BUFFERS + below(4)));

	return ONE_OF(steady, steady, physical(page(SHIFTING - 1)), shifting_page(), shifting_page(),
		      foreign_page());
}

static void lay_out_accomplice(void)
{
	struct enclave *e = open_image("accomplice");
	struct nsgx_page_op *op = (void *)page(BUILD_LIST);

	e->secs.base = ACCOMPLICE_BASE;
	e->secs.attributes.flags |= SGX_DEBUG;
	memcpy(page(SECS), &e->secs, sizeof(e->secs));
	memcpy(page(SIGSTRUCT), &e->image->sigstruct, sizeof(e->image->sigstruct));
	for (size_t i = 0; i < e->image->segment_count; i++) {
		const struct segment *s = &e->image->segments[i];

		if (s->flags == SGX_TCS)
			accomplice_tcs = ACCOMPLICE_BASE + s->offset;
		for (size_t at = 0; at < s->size; at += SGX_PAGE) {
			uint8_t *copy = page(IMAGE + accomplice_pages++);

			CHECK(copy < page(OP_LIST));
			if (s->file_offset)
				memcpy(copy, (uint8_t *)e->image + s->file_offset + at, SGX_PAGE);
			*op++ = (struct nsgx_page_op){
				s->offset + at, physical(copy), s->flags, .chunks = s->measured ? 0xffff : 0
			};
		}
	}
	*(struct nsgx_grant *)page(GRANT) = (struct nsgx_grant){ 0, 2 * ACCOMPLICE_BASE, 7 };
}

void set_stage(void)
{
	enum { PRESENT_WRITABLE_USER = 7 };
	struct nsgx_page_op *ops = (void *)page(OP_LIST);
	uint64_t *request = (uint64_t *)page(ATTEST_REQUEST);

	lay_out_accomplice();
	write_vmsa(page(VMSA_MODEL));
	for (int table = ROOT_TABLE; table < LAST_TABLE; table++)
		*(uint64_t *)page(table) = physical(page(table + 1)) | facts.c_bit | PRESENT_WRITABLE_USER;
	/* Zero is an address of the guest's. */
	for (size_t i = 0; i < SGX_PAGE / 8; i++)
		((uint64_t *)page(PAGE_LIST))[i] = OWN_IMAGE;
	for (size_t i = 0; i <= NSGX_MAX_BATCH; i++)
		ops[i].address = OWN_IMAGE;
	for (int i = 0; i < 4; i++)
		request[2 * i] = OWN_IMAGE;
}

uint64_t build_accomplice(void)
{
	struct raw_call created = raw((struct raw_call){ MONITOR(ECREATE), .rcx = physical(page(SECS)) });
	uint64_t id = created.rcx;

	CHECK_EQ((uint32_t)created.rax, 0);
	CHECK_EQ(call(MONITOR(EADD), id, physical(page(BUILD_LIST)), accomplice_pages), 0);
	CHECK_EQ(call(MONITOR(EINIT), id, physical(page(SIGSTRUCT))), 0);
	CHECK_EQ(call(MONITOR(GRANT), id, physical(page(GRANT)), physical(page(ROOT_TABLE))), 0);
	return id;
}
