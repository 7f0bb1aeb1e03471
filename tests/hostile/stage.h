/*
 * The arena of the random calls. They must harm nothing but the firmware, so an address that the
 * firmware could write to, in a register or in memory, is always one of the arena's or a foreign one.
 * Whatever holds such addresses is therefore never the target of a write.
 */
#ifndef TESTS_STAGE_H
#define TESTS_STAGE_H

#include "powers.h"

#define ACCOMPLICE_BASE (1ul << 30)
/* Pages of the forged process. The last is only ever mapped to what is not the guest's. */
enum window { SOURCE, DESTINATION, FORBIDDEN };
#define WINDOW(window) ((window) * SGX_PAGE)

/* Pages of the arena. All vCPUs use them at once. */
enum {
	ROOT_TABLE = 1, LAST_TABLE = ROOT_TABLE + 3,
	PAGE_LIST, ATTEST_REQUEST, GRANT, ODD_GRANT, SECS, SIGSTRUCT, VMSA_MODEL, CALLING_AREA, BUILD_LIST,
	/* Two of each. */
	THREADS, BYSTANDER_COPIES = THREADS + 2, BYSTANDER_LIST = BYSTANDER_COPIES + 2,
	IMAGE, OP_LIST = IMAGE + 32,
	/* A long write from one of these ends within the arena too. */
	BUFFERS = OP_LIST + 16,
	/* From here on, a page may be unvalidated or a VMSA, so only VMPL0 touches it. */
	SHIFTING = 512,
};

extern struct secret bystander;
extern uint64_t accomplice_tcs, accomplice_pages;

void set_stage(void);
/* Builds an enclave from accomplice.S with raw calls alone. */
uint64_t build_accomplice(void);

/* Each thread has its own sequence. */
void seed(uint64_t);
uint64_t below(uint64_t limit);
uint64_t any_number(void);
#define ONE_OF(...) ({ const uint64_t all_[] = { __VA_ARGS__ }; all_[below(LENGTH(all_))]; })

uint64_t foreign_page(void);
bool is_foreign(uint64_t address);
uint64_t shifting_page(void);
/* Any of the three kinds: a steady page, a shifting one, or a foreign one. */
uint64_t some_page(void);

#endif
