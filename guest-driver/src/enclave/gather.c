// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Pages that a loader adds a few at a time, held back so that they share a round trip.
 *
 * The ioctl has returned by the time they reach the monitor, so a page is gathered
 * only if its EADD cannot be refused: its content is copied, its place and its EPC
 * frame are taken, and the monitor has the tables for it. The driver counts it as
 * resident, so whoever tells the monitor about the enclave's pages flushes first.
 * That includes the reclaimer, so a loader that stops halfway keeps nothing from it.
 */

#include <linux/highmem.h>
#include <linux/slab.h>

#include "enclave/enclave.h"

/* All the pages of one table but the first, which makes the monitor add that table. */
#define CAPACITY (NSGX_TABLE_ENTRIES - 1)

struct nsgx_gathered {
	struct nsgx_page_op ops[CAPACITY];
	/* The first @count hold copies. Others are left from an earlier batch, or NULL. */
	struct page *copies[CAPACITY];
	unsigned int count;
};

/* Those of all enclaves. */
static atomic_long_t gathered_pages;

/* The frames that are taken, but that the monitor still counts as free. */
unsigned long nsgx_gathered_pages(void)
{
	return atomic_long_read(&gathered_pages);
}

/* Adds the gathered pages. An error means that the enclave lacks pages that it was promised. */
int nsgx_gather_flush(struct nsgx_enclave *enclave)
{
	struct nsgx_gathered *gathered = enclave->gathered;
	unsigned int done;
	u32 status;

	lockdep_assert_held(&enclave->lock);
	if (!gathered || !gathered->count)
		return enclave->gather_error;

	status = nsgx_call_batch(NSGX_CALL_EADD, enclave->id, gathered->ops, gathered->count,
				 &done);
	if (status) {
		/* Only something else in this kernel that calls the monitor can cause it. */
		pr_err("enclave %llu cannot be built: the monitor refused the page at offset %#llx, with status %#x\n",
		       enclave->id, gathered->ops[done].offset, status);
		enclave->gather_error = nsgx_errno(status);
	}
	for (; done < gathered->count; done++)
		nsgx_page_erase(enclave, PHYS_PFN(gathered->ops[done].offset));
	atomic_long_sub(gathered->count, &gathered_pages);
	gathered->count = 0;
	return enclave->gather_error;
}

/* Frees the copies, and forgets those that were not flushed. */
void nsgx_gather_free(struct nsgx_enclave *enclave)
{
	struct nsgx_gathered *gathered = enclave->gathered;

	if (!gathered)
		return;
	atomic_long_sub(gathered->count, &gathered_pages);
	for (unsigned int i = 0; i < CAPACITY && gathered->copies[i]; i++)
		__free_page(gathered->copies[i]);
	kfree(gathered);
	enclave->gathered = NULL;
}

/* Both of the above. */
int nsgx_gather_end(struct nsgx_enclave *enclave)
{
	int err = nsgx_gather_flush(enclave);

	nsgx_gather_free(enclave);
	return err;
}

/* Whether the enclave has another page in the table that would describe the one at @index. */
static bool has_table(struct nsgx_enclave *enclave, pgoff_t index)
{
	unsigned long first = round_down(index, NSGX_TABLE_ENTRIES), other;
	struct nsgx_page *page;

	xa_for_each_range(&enclave->pages, other, page, first, first + NSGX_TABLE_ENTRIES - 1) {
		if (other != index)
			return true;
	}
	return false;
}

/*
 * Takes a copy of @source for @op, whose page is recorded and has a reservation.
 * If it gives false, the caller must flush and add the page itself.
 */
bool nsgx_gather(struct nsgx_enclave *enclave, const struct nsgx_page_op *op, struct page *source)
{
	gfp_t gfp = GFP_KERNEL_ACCOUNT | __GFP_NORETRY | __GFP_NOWARN;
	pgoff_t index = PHYS_PFN(op->offset);
	struct nsgx_gathered *gathered;
	struct page **copy;

	lockdep_assert_held(&enclave->lock);
	/* The monitor judges the content of a TCS. */
	if (op->flags >> 8 != SGX_PAGE_TYPE_REG || !has_table(enclave, index) ||
	    enclave->gather_error)
		return false;
	if (!enclave->gathered)
		enclave->gathered = kzalloc(sizeof(*gathered), gfp);
	gathered = enclave->gathered;
	if (!gathered)
		return false;
	copy = &gathered->copies[gathered->count];
	if (!*copy)
		*copy = alloc_page(gfp);
	if (!*copy)
		return false;

	copy_highpage(*copy, source);
	gathered->ops[gathered->count] = *op;
	gathered->ops[gathered->count++].address = PFN_PHYS(page_to_pfn(*copy));
	atomic_long_inc(&gathered_pages);
	nsgx_page_set_resident(enclave, index, true);
	if (gathered->count == CAPACITY)
		nsgx_gather_flush(enclave);
	return true;
}
