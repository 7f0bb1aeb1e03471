// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Sealing a batch of pages into the backing file. */

#include <linux/pagemap.h>

#include "paging/paging.h"

/* True if the monitor wrote the page into the backing file. */
static bool record_eviction(struct nsgx_enclave *enclave, const struct nsgx_page_op *op)
{
	pgoff_t index = PHYS_PFN(op->offset);
	struct nsgx_page *page = xa_load(&enclave->pages, index);
	u64 form = enclave->pager ? op->flags : 0;

	if (!(form & NSGX_FORM_KEPT)) {
		nsgx_copy_forget(enclave, index);
		page->form = form;
		memcpy(page->tag, op->tag, sizeof(page->tag));
	}
	nsgx_page_set_resident(enclave, index, false);
	if (enclave->pager)
		enclave->pager_hooks->note_eviction(enclave, index, form);
	return !(form & (NSGX_FORM_KEPT | NSGX_FORM_ZERO));
}

/* Evicts what it can of @batch, lets go of its backing pages, and returns how many went. */
unsigned int nsgx_pages_evict(struct nsgx_enclave *enclave, struct nsgx_batch *batch,
			      unsigned int count)
{
	const struct nsgx_pager_hooks *pager = enclave->pager_hooks;
	unsigned int evicted = 0, i;
	struct nsgx_run unused = {};

	if (!count)
		return 0;
	for (i = 0; i < count; i++) {
		/* A call that is refused as a whole writes no results. */
		batch->ops[i].result = NSGX_STATUS_INCOMPLETE;
		if (pager)
			batch->ops[i].flags |= NSGX_WITH_PAGER;
		if (pager && pager->has_copy(enclave, PHYS_PFN(batch->ops[i].offset)))
			batch->ops[i].flags |= NSGX_HAS_COPY;
	}
	nsgx_call(NSGX_CALL_EWB, &(struct nsgx_args){ enclave->id, __pa(batch->ops), count });

	for (i = 0; i < count; i++) {
		struct nsgx_page_op *op = &batch->ops[i];

		if (!op->result && record_eviction(enclave, op))
			set_page_dirty_lock(batch->pages[i]);
		else if (pager)
			nsgx_backing_drop_later(enclave, &unused, PHYS_PFN(op->offset));
		evicted += !op->result;
	}
	release_pages(batch->pages, count);
	nsgx_backing_drop(enclave, unused.first, unused.count);
	if (pager)
		pager->batch_evicted(enclave);
	return evicted;
}
