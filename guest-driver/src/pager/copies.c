// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The copies that pass between a pager and its enclave. */

#include <linux/highmem.h>
#include <linux/slab.h>

#include "pager/pager.h"
#include "paging/paging.h"

/* How many far pages a gathering asks for at once. A thread's page may wait behind them. */
#define GATHER_BATCH 256

static void describe(struct nestedsgx_sealed_page *entry, pgoff_t index, const u8 *tag, u32 status)
{
	*entry = (struct nestedsgx_sealed_page){ PFN_PHYS(index), .status = status };
	memcpy(entry->tag, tag, sizeof(entry->tag));
}

/* NULL unless the entry names the page's latest copy. */
static struct nsgx_page *page_of(struct nsgx_enclave *enclave,
				 const struct nestedsgx_sealed_page *entry)
{
	struct nsgx_page *page = xa_load(&enclave->pages, PHYS_PFN(entry->offset));

	return page && !memcmp(page->tag, entry->tag, sizeof(page->tag)) ? page : NULL;
}

/* Gathered pages are loaded, so each is known to be good before the store forgets it. */
static void want_the_next(struct nsgx_enclave *enclave)
{
	struct nsgx_pager *pager = enclave->pager;
	unsigned int count = 0;
	struct nsgx_page *page;
	unsigned long index;

	xa_for_each_start(&enclave->pages, index, page, pager->gather_cursor) {
		if (!nsgx_is_far(enclave, index)) {
			cond_resched();
			continue;
		}
		/* No page becomes far while we gather. */
		if (!count)
			pager->gather_cursor = index;
		nsgx_want(enclave, index, NSGX_WANT_RESIDENT);
		if (++count == GATHER_BATCH)
			break;
	}
	if (!count)
		nsgx_pager_set_state(pager, NESTEDSGX_PAGER_GATHERED);
}

bool nsgx_pager_list_wanted(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	unsigned int count = 0;
	struct nsgx_page *page;
	unsigned long index;

	guard(mutex)(&enclave->lock);

	if (enclave->pager->info.state == NESTEDSGX_PAGER_GATHERING &&
	    !xa_marked(&enclave->pages, NSGX_WANTED))
		want_the_next(enclave);
	xa_for_each_marked(&enclave->pages, index, page, NSGX_WANTED) {
		if (count == transfer->request.count)
			break;
		describe(&transfer->entries[count++], index, page->tag,
			 page->want == NSGX_WANT_AHEAD ? 0 : NESTEDSGX_COPY_AWAITED);
		xa_clear_mark(&enclave->pages, index, NSGX_WANTED);
	}
	if (count)
		transfer->request.count = count;
	return count;
}

/* What is still to be done with a fetched copy. */
static enum nsgx_want want_of(struct nsgx_enclave *enclave,
			      const struct nestedsgx_sealed_page *entry)
{
	struct nsgx_page *page = page_of(enclave, entry);

	return page && entry->status <= NESTEDSGX_COPY_AWAITED ? page->want : NSGX_WANT_NOTHING;
}

static bool is_to_load(enum nsgx_want want)
{
	return want == NSGX_WANT_AHEAD || want == NSGX_WANT_RESIDENT;
}

/* Gives how many entries are to be loaded. A page that there is no memory to stage is one. */
static unsigned int stage(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	struct nsgx_pager *pager = enclave->pager;
	unsigned int to_load = 0, staged = 0;

	guard(mutex)(&enclave->lock);

	for (unsigned int i = 0; i < transfer->request.count; i++) {
		const struct nestedsgx_sealed_page *entry = &transfer->entries[i];
		struct nsgx_page *page = page_of(enclave, entry);
		pgoff_t index = PHYS_PFN(entry->offset);

		if (want_of(enclave, entry) == NSGX_WANT_STAGED) {
			if (nsgx_backing_write(enclave, index, transfer->pages[i])) {
				page->want = NSGX_WANT_RESIDENT;
			} else {
				page->staged = true;
				page->want = NSGX_WANT_NOTHING;
				xa_clear_mark(&enclave->pages, index, NSGX_WANTED);
				staged++;
			}
		}
		to_load += is_to_load(want_of(enclave, entry));
	}
	pager->info.fetched += staged;
	if (staged)
		nsgx_announce(&pager->progress, &pager->for_progress);
	return to_load;
}

/* One round trip, from entry @next on. It ends at a bad copy, which spoils no other. */
static int recall_some(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer,
		       struct nsgx_batch *batch, unsigned int *next, unsigned int *done)
{
	struct nestedsgx_sealed_page *entries = transfer->entries;
	struct nsgx_pager *pager = enclave->pager;
	unsigned int count = 0, first = *next, i;
	u32 status;

	guard(mutex)(&enclave->lock);

	for (i = first; i < transfer->request.count && count < batch->capacity; i++) {
		struct nsgx_page_op *op = &batch->ops[count];

		if (!is_to_load(want_of(enclave, &entries[i])))
			continue;
		*op = (struct nsgx_page_op){
			.offset = entries[i].offset,
			.address = PFN_PHYS(page_to_pfn(transfer->pages[i])),
			.flags = page_of(enclave, &entries[i])->form | NSGX_WITH_PAGER,
		};
		memcpy(op->tag, entries[i].tag, sizeof(op->tag));
		count++;
	}
	*next = i;

	status = nsgx_call_batch(NSGX_CALL_ELDU, enclave->id, batch->ops, count, done);
	for (i = 0; i < *done; i++)
		nsgx_page_set_resident(enclave, PHYS_PFN(batch->ops[i].offset), true);
	pager->info.fetched += *done;
	if (*done)
		nsgx_announce(&pager->progress, &pager->for_progress);
	if (nsgx_sgx_error(status) != NSGX_SGX_MAC_COMPARE_FAIL)
		return nsgx_errno(status);

	for (i = first; entries[i].offset != batch->ops[*done].offset; i++)
		;
	entries[i].status = NESTEDSGX_COPY_REFUSED;
	pager->info.refused++;
	*next = i + 1;
	return 0;
}

int nsgx_pager_supply(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	unsigned int left = stage(enclave, transfer), next = 0;
	int err = 0;

	while (!err && left && next < transfer->request.count) {
		long reserved = nsgx_epc_reserve(enclave, left, NSGX_TO_RELOAD);
		struct nsgx_batch batch;
		unsigned int done = 0;

		if (reserved < 0)
			return reserved;
		err = nsgx_batch_alloc(&batch, reserved) ?:
		      recall_some(enclave, transfer, &batch, &next, &done);
		nsgx_batch_free(&batch);
		nsgx_epc_unreserve(enclave, reserved, done);
		left -= done;
		cond_resched();
	}
	return err;
}

bool nsgx_pager_take(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	unsigned int count = 0, room = transfer->request.count;
	struct nsgx_obsolete *note, *later;
	struct nsgx_page *page;
	unsigned long index;

	guard(mutex)(&enclave->lock);

	/* Half the room at most, so that neither kind holds up the other. */
	list_for_each_entry_safe(note, later, &enclave->pager->obsolete, link) {
		if (count == DIV_ROUND_UP(room, 2))
			break;
		describe(&transfer->entries[count++], note->index, note->tag,
			 NESTEDSGX_COPY_OBSOLETE);
		list_del(&note->link);
		kfree(note);
	}
	xa_for_each_marked(&enclave->pages, index, page, NSGX_DUE) {
		if (count == room || nsgx_backing_read(enclave, index, transfer->pages[count]))
			break;
		describe(&transfer->entries[count++], index, page->tag, 0);
	}
	if (count)
		transfer->request.count = count;
	return count;
}

int nsgx_pager_stored(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	struct nsgx_pager *pager = enclave->pager;
	struct nsgx_run unneeded = {};

	guard(mutex)(&enclave->lock);

	if (pager->info.state != NESTEDSGX_PAGER_SPLIT)
		return 0;
	for (unsigned int i = 0; i < transfer->request.count; i++) {
		const struct nestedsgx_sealed_page *entry = &transfer->entries[i];
		struct nsgx_page *page = page_of(enclave, entry);
		pgoff_t index = PHYS_PFN(entry->offset);

		if (entry->status)
			continue;
		pager->info.written++;
		if (!page) {
			/* It was loaded and evicted again while the store wrote. */
			nsgx_copy_is_obsolete(enclave, index, entry->tag);
		} else if (!page->stored) {
			nsgx_copy_is_stored(enclave, index);
			nsgx_backing_drop_later(enclave, &unneeded, index);
		}
	}
	nsgx_backing_drop(enclave, unneeded.first, unneeded.count);
	nsgx_announce(&pager->progress, &pager->for_progress);
	return 0;
}
