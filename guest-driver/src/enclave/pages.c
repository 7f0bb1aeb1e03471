// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The record of an enclave's pages. */

#include <linux/slab.h>

#include "enclave/enclave.h"

bool nsgx_range_is_valid(const struct nsgx_enclave *enclave, u64 offset, u64 length)
{
	return length && PAGE_ALIGNED(offset | length) &&
	       offset < enclave->size && length <= enclave->size - offset;
}

/* Records a page that is not yet resident. -EBUSY if there is one already. */
int nsgx_page_insert(struct nsgx_enclave *enclave, pgoff_t index, u8 type, u8 max_access)
{
	gfp_t gfp = GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN;
	struct nsgx_page *page = kzalloc(sizeof(*page), gfp);
	int err;

	lockdep_assert_held(&enclave->lock);
	if (!page)
		return -ENOMEM;
	page->type = type;
	page->max_access = max_access;
	err = xa_insert(&enclave->pages, index, page, gfp);
	if (err)
		kfree(page);
	return err;
}

void nsgx_page_erase(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page;

	nsgx_copy_forget(enclave, index);
	if (xa_get_mark(&enclave->pages, index, NSGX_RESIDENT))
		nsgx_page_set_resident(enclave, index, false);
	page = xa_erase(&enclave->pages, index);
	if (page && page->state == NSGX_PAGE_MISSING)
		enclave->arrival_hooks->missing_page_erased(enclave);
	kfree(page);
}

/* A page that comes in uses up a reservation. One that goes gives it back. */
void nsgx_page_set_resident(struct nsgx_enclave *enclave, pgoff_t index, bool resident)
{
	lockdep_assert_held(&enclave->lock);
	if (resident) {
		if (enclave->pager_hooks)
			enclave->pager_hooks->note_load(enclave, index);
		xa_set_mark(&enclave->pages, index, NSGX_RESIDENT);
		WRITE_ONCE(enclave->resident, enclave->resident + 1);
	} else {
		xa_clear_mark(&enclave->pages, index, NSGX_RESIDENT);
		WRITE_ONCE(enclave->resident, enclave->resident - 1);
		nsgx_epc_release(enclave, 1);
	}
}
