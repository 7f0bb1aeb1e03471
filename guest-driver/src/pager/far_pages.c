// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Which copies of an enclave's pages its pager's store has, and waiting for one to come back. */

#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "pager/pager.h"
#include "paging/paging.h"

/* Whoever waits asks again this often, so a pager has nothing to remember. */
#define ASK_AGAIN	(HZ / 2)
/* A migration may have its program paused, and must be able to give up. */
#define EXPORT_TIMEOUT	(60 * HZ)

bool nsgx_is_far(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	return page && page->stored && !xa_get_mark(&enclave->pages, index, NSGX_RESIDENT);
}

/* Whether a resident page may be evicted without a write, if it is still clean. */
bool nsgx_has_copy(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	return page->stored && enclave->pager->info.state == NESTEDSGX_PAGER_SPLIT;
}

static void clear_due(struct nsgx_enclave *enclave, pgoff_t index)
{
	if (xa_get_mark(&enclave->pages, index, NSGX_DUE)) {
		xa_clear_mark(&enclave->pages, index, NSGX_DUE);
		enclave->pager->info.backlog--;
	}
}

void nsgx_copy_unstage(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	if (!page)
		return;
	if (page->staged)
		nsgx_backing_drop(enclave, index, 1);
	page->staged = false;
	if (page->want == NSGX_WANT_STAGED) {
		page->want = NSGX_WANT_NOTHING;
		xa_clear_mark(&enclave->pages, index, NSGX_WANTED);
	}
}

/* The page is about to be resident, or to lose its copy. */
void nsgx_note_load(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	clear_due(enclave, index);
	if (!nsgx_is_far(enclave, index))
		return;
	nsgx_copy_unstage(enclave, index);
	page->want = NSGX_WANT_NOTHING;
	xa_clear_mark(&enclave->pages, index, NSGX_WANTED);
	enclave->pager->info.far--;
}

/* The store has the copy that the page's tag names. The caller drops the backing file's. */
void nsgx_copy_is_stored(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	if (page->stored)
		return;
	page->stored = true;
	clear_due(enclave, index);
	enclave->pager->info.far += nsgx_is_far(enclave, index);
}

/* Without memory for the note, the copy stays in the store until the enclave ends. */
void nsgx_copy_is_obsolete(struct nsgx_enclave *enclave, pgoff_t index, const u8 *tag)
{
	struct nsgx_obsolete *note = kmalloc(sizeof(*note), GFP_KERNEL | __GFP_NOWARN);
	struct nsgx_pager *pager = enclave->pager;

	if (!note)
		return;
	note->index = index;
	memcpy(note->tag, tag, sizeof(note->tag));
	list_add_tail(&note->link, &pager->obsolete);
}

void nsgx_forget_far_copy(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	if (!page)
		return;
	nsgx_note_load(enclave, index);
	if (page->stored && enclave->pager->info.state == NESTEDSGX_PAGER_SPLIT)
		nsgx_copy_is_obsolete(enclave, index, page->tag);
	page->stored = false;
}

/* The page has just left the EPC, and SPILL gave this @form. */
void nsgx_note_eviction(struct nsgx_enclave *enclave, pgoff_t index, u64 form)
{
	struct nestedsgx_pager_info *info = &enclave->pager->info;

	if (form & NSGX_FORM_KEPT) {
		info->kept++;
		info->far++;
	} else if (form & NSGX_FORM_ZERO) {
		info->zero++;
	} else if (info->state == NESTEDSGX_PAGER_SPLIT) {
		xa_set_mark(&enclave->pages, index, NSGX_DUE);
		info->backlog++;
	}
}

void nsgx_want(struct nsgx_enclave *enclave, pgoff_t index, enum nsgx_want want)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	page->want = max_t(u8, page->want, want);
	xa_set_mark(&enclave->pages, index, NSGX_WANTED);
}

void nsgx_pager_wake_all(struct nsgx_pager *pager)
{
	nsgx_announce(&pager->wants, &pager->for_wants);
	nsgx_announce(&pager->backlog, &pager->for_backlog);
	nsgx_announce(&pager->progress, &pager->for_progress);
}

void nsgx_pager_set_state(struct nsgx_pager *pager, u64 state)
{
	WRITE_ONCE(pager->info.state, state);
	nsgx_pager_wake_all(pager);
}

/* Sleeps until there has been progress since @seen, or it is time to ask again. */
static int await_progress(struct nsgx_enclave *enclave, int seen)
{
	struct nsgx_pager *pager = enclave->pager;

	if (nsgx_is_lost(enclave))
		return -ENOTRECOVERABLE;
	wait_event_interruptible_timeout(pager->for_progress, atomic_read(&pager->progress) != seen,
					 ASK_AGAIN);
	return signal_pending(current) ? -EAGAIN : 0;
}

/*
 * Each page that comes in pushes one out. So an enclave that waits here cannot
 * fill the machine's memory while its store is slow or its pager dead.
 */
int nsgx_await_backlog(struct nsgx_enclave *enclave, bool may_sleep)
{
	struct nsgx_pager *pager = enclave->pager;
	int err = 0;

	while (!err) {
		int seen = atomic_read_acquire(&pager->progress);

		if (READ_ONCE(pager->info.backlog) < NESTEDSGX_PAGER_BACKLOG)
			break;
		err = may_sleep ? await_progress(enclave, seen) : -EAGAIN;
	}
	return err;
}

/* False if there is no need to wait for the page. */
static bool ask_for_run(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_pager *pager = enclave->pager;
	unsigned int count;

	guard(mutex)(&enclave->lock);

	count = nsgx_run_to_load(enclave, index, nsgx_is_far);
	if (!count || pager->info.backlog >= NESTEDSGX_PAGER_BACKLOG)
		return count;
	for (unsigned int i = 0; i < count; i++)
		nsgx_want(enclave, index + i, i ? NSGX_WANT_AHEAD : NSGX_WANT_RESIDENT);
	nsgx_announce(&pager->wants, &pager->for_wants);
	return true;
}

/* Waits while the page is far. A signal ends the wait with -EAGAIN. */
int nsgx_await_far_page(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_pager *pager = enclave->pager;
	int err = 0;

	while (!err) {
		int seen = atomic_read_acquire(&pager->progress);

		if (!ask_for_run(enclave, index))
			break;
		err = await_progress(enclave, seen);
	}
	return err;
}

/* Gives how many of the entries that EXPORT found evicted are still only in the store. */
static unsigned int ask_to_stage(struct nsgx_enclave *enclave,
				 const struct nestedsgx_sealed_page *entries, unsigned int count)
{
	unsigned int lacking = 0;

	guard(mutex)(&enclave->lock);

	for (unsigned int i = 0; i < count; i++) {
		pgoff_t index = PHYS_PFN(entries[i].offset);
		struct nsgx_page *page = xa_load(&enclave->pages, index);

		if (entries[i].status == NSGX_STATUS_NOT_RESIDENT && nsgx_is_far(enclave, index) &&
		    !page->staged) {
			nsgx_want(enclave, index, NSGX_WANT_STAGED);
			lacking++;
		}
	}
	if (lacking)
		nsgx_announce(&enclave->pager->wants, &enclave->pager->for_wants);
	return lacking;
}

/* Whatever it returns, the caller must unstage each entry's page. */
int nsgx_await_staged(struct nsgx_enclave *enclave, const struct nestedsgx_sealed_page *entries,
		      unsigned int count)
{
	unsigned long deadline = jiffies + EXPORT_TIMEOUT;
	int err = 0;

	while (!err) {
		int seen = atomic_read_acquire(&enclave->pager->progress);

		if (!ask_to_stage(enclave, entries, count))
			break;
		err = time_after(jiffies, deadline) ? -ETIMEDOUT : await_progress(enclave, seen);
	}
	return err == -EAGAIN ? -EINTR : err;
}
