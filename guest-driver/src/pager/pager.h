/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * An enclave whose evicted pages rest in a store. Such a page goes through
 * these states, and has a good copy in each:
 *
 *   resident -> due: in the backing file -> far: only in the store -> resident
 *
 * A page that comes back keeps its stored copy until it is written.
 */
#ifndef NSGX_PAGER_H
#define NSGX_PAGER_H

#include "base/transfer.h"
#include "enclave/enclave.h"

/* More marks of nsgx_enclave.pages: what TAKE and WANTED will list. */
#define NSGX_DUE	XA_MARK_1
#define NSGX_WANTED	XA_MARK_2

/* Why a far page is to be fetched. A later one outranks an earlier. */
enum nsgx_want {
	NSGX_WANT_NOTHING,
	NSGX_WANT_AHEAD,
	/* Into the backing file, unopened, for EXPORT. */
	NSGX_WANT_STAGED,
	NSGX_WANT_RESIDENT,
};

/* It outlives its enclave for as long as a descriptor is open. */
struct nsgx_pager {
	struct kref ref;
	/* Under nsgx_enclaves_lock. NULL once the enclave is gone. */
	struct nsgx_enclave *enclave;

	/* Written under the enclave's lock. */
	struct nestedsgx_pager_info info;
	struct list_head obsolete;
	unsigned long gather_cursor;

	/* A pager's threads wait for these three, and an enclave's for the last two. */
	wait_queue_head_t for_wants, for_backlog, for_progress;
	atomic_t wants, backlog, progress;
};

/* A copy in the store that no page needs any more. */
struct nsgx_obsolete {
	struct list_head link;
	pgoff_t index;
	u8 tag[16];
};

static inline void nsgx_announce(atomic_t *events, wait_queue_head_t *queue)
{
	atomic_inc(events);
	wake_up_all(queue);
}

/* far_pages.c. But for those that wait or wake, these need the enclave's lock. */
bool nsgx_is_far(struct nsgx_enclave *enclave, pgoff_t index);
bool nsgx_has_copy(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_copy_is_stored(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_copy_is_obsolete(struct nsgx_enclave *enclave, pgoff_t index, const u8 *tag);
void nsgx_forget_far_copy(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_copy_unstage(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_note_load(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_note_eviction(struct nsgx_enclave *enclave, pgoff_t index, u64 form);
void nsgx_want(struct nsgx_enclave *enclave, pgoff_t index, enum nsgx_want want);
void nsgx_pager_wake_all(struct nsgx_pager *pager);
void nsgx_pager_set_state(struct nsgx_pager *pager, u64 state);
int nsgx_await_backlog(struct nsgx_enclave *enclave, bool may_sleep);
int nsgx_await_far_page(struct nsgx_enclave *enclave, pgoff_t index);
int nsgx_await_staged(struct nsgx_enclave *enclave, const struct nestedsgx_sealed_page *entries,
		      unsigned int count);

/* copies.c. The first two give false if there is nothing to list yet. */
bool nsgx_pager_list_wanted(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer);
bool nsgx_pager_take(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer);
int nsgx_pager_supply(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer);
int nsgx_pager_stored(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer);

/* pager.c */
long nsgx_ioctl_open_pager(void __user *argument);
long nsgx_ioctl_sample_use(struct nsgx_enclave *enclave, void __user *argument);

#endif /* NSGX_PAGER_H */
