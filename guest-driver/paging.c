// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Moving pages in and out of the EPC. Evicted ones rest, sealed, in a shmem file. */

#include <linux/pagemap.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/shmem_fs.h>

#include "migration.h"
#include "paging.h"

#define MAX_READ_AHEAD 128

/*
 * The enclave's owner pays for the page, whoever evicts it. A shortage is an
 * error here: the OOM killer could not tell whose memory this is.
 */
struct page *nsgx_backing_get(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct address_space *mapping = enclave->backing->f_mapping;
	gfp_t gfp = mapping_gfp_mask(mapping) | __GFP_RETRY_MAYFAIL | __GFP_NOWARN;
	struct mem_cgroup *previous = set_active_memcg(enclave->owner.memcg);
	struct page *page = shmem_read_mapping_page_gfp(mapping, index, gfp);

	set_active_memcg(previous);
	return page;
}

void nsgx_backing_drop(struct nsgx_enclave *enclave, pgoff_t first, unsigned long count)
{
	if (count)
		shmem_truncate_range(file_inode(enclave->backing), PFN_PHYS(first),
				     PFN_PHYS(first + count) - 1);
}

/* Evicts what it can of @batch, lets go of its backing pages, and returns how many went. */
unsigned int nsgx_pages_evict(struct nsgx_enclave *enclave, struct nsgx_batch *batch,
			      unsigned int count)
{
	unsigned int evicted = 0, i;

	if (!count)
		return 0;
	/* A call that is refused as a whole writes no results. */
	for (i = 0; i < count; i++)
		batch->ops[i].result = NSGX_STATUS_INCOMPLETE;
	nsgx_call(NSGX_CALL_EWB, &(struct nsgx_args){ enclave->id, __pa(batch->ops), count });

	for (i = 0; i < count; i++) {
		struct nsgx_page_op *op = &batch->ops[i];
		struct nsgx_page *page = xa_load(&enclave->pages, PHYS_PFN(op->offset));

		if (op->result)
			continue;
		page->form = 0;
		memcpy(page->tag, op->tag, sizeof(page->tag));
		set_page_dirty_lock(batch->pages[i]);
		nsgx_page_set_resident(enclave, PHYS_PFN(op->offset), false);
		evicted++;
	}
	release_pages(batch->pages, count);
	return evicted;
}

bool nsgx_is_evicted(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	return page && page->state == NSGX_PAGE_HERE &&
	       !xa_get_mark(&enclave->pages, index, NSGX_RESIDENT);
}

/*
 * A sequential reader leaves a run of resident pages behind it. Loading as many
 * again doubles its stride at each fault, and needs no state for each thread.
 */
static unsigned int pages_to_load(struct nsgx_enclave *enclave, pgoff_t index)
{
	unsigned int count;

	guard(mutex)(&enclave->lock);

	if (!nsgx_is_evicted(enclave, index))
		return 0;
	for (count = 1; count < MAX_READ_AHEAD && count <= index; count++) {
		if (!xa_get_mark(&enclave->pages, index - count, NSGX_RESIDENT) ||
		    !nsgx_is_evicted(enclave, index + count))
			break;
	}
	return count;
}

/* Only a failure of the first page is an error: nobody has asked for the others. */
static int load_run(struct nsgx_enclave *enclave, pgoff_t first, struct nsgx_batch *batch,
		    unsigned int limit, unsigned int *done)
{
	unsigned int count, held = 0, i;
	int err = 0;
	u32 status;

	guard(mutex)(&enclave->lock);

	for (count = 0; count < limit && nsgx_is_evicted(enclave, first + count); count++) {
		struct nsgx_page *page = xa_load(&enclave->pages, first + count);
		struct nsgx_page_op *op = &batch->ops[count];

		if (!(page->form & NSGX_FORM_ZERO)) {
			batch->pages[held] = nsgx_backing_get(enclave, first + count);
			err = PTR_ERR_OR_ZERO(batch->pages[held]);
			if (err)
				break;
			op->address = PFN_PHYS(page_to_pfn(batch->pages[held++]));
		}
		op->offset = PFN_PHYS(first + count);
		op->flags = page->form;
		memcpy(op->tag, page->tag, sizeof(op->tag));
	}

	status = nsgx_call_batch(NSGX_CALL_ELDU, enclave->id, batch->ops, count, done);
	release_pages(batch->pages, held);
	if (!*done) {
		if (nsgx_sgx_error(status))
			pr_err_ratelimited("enclave %llu of process %d: the evicted page at offset %#llx was altered or replayed, and is lost\n",
					   enclave->id, pid_nr(enclave->owner.pid), PFN_PHYS(first));
		return nsgx_errno(status) ?: err;
	}

	for (i = 0; i < *done; i++)
		nsgx_page_set_resident(enclave, first + i, true);
	nsgx_backing_drop(enclave, first, *done);
	return 0;
}

static int load(struct nsgx_enclave *enclave, pgoff_t index, unsigned int wanted,
		enum nsgx_purpose purpose, unsigned int *done)
{
	struct nsgx_batch batch;
	long reserved;
	int err;

	*done = 0;
	if (!wanted)
		return 0;
	reserved = nsgx_epc_reserve(enclave, wanted, purpose);
	if (reserved < 0)
		return reserved;

	err = nsgx_batch_alloc(&batch, reserved);
	if (!err)
		err = load_run(enclave, index, &batch, batch.capacity, done);
	nsgx_batch_free(&batch);
	nsgx_epc_release(enclave, reserved - *done);
	return err;
}

/* Brings the page back if it is evicted. -EIO means that it never will come back. */
int nsgx_page_load(struct nsgx_enclave *enclave, pgoff_t index)
{
	unsigned int done;

	return nsgx_await_page(enclave, index, true) ?:
	       load(enclave, index, pages_to_load(enclave, index), NSGX_TO_RELOAD, &done);
}

static bool find_evicted(struct nsgx_enclave *enclave, pgoff_t *index, pgoff_t last)
{
	guard(mutex)(&enclave->lock);

	for (; *index <= last && xa_find(&enclave->pages, index, last, XA_PRESENT); ++*index) {
		if (nsgx_is_evicted(enclave, *index))
			return true;
	}
	return false;
}

/* Loads what is evicted in the range, until the free room is used up. */
int nsgx_pages_prefetch(struct nsgx_enclave *enclave, pgoff_t first, pgoff_t last)
{
	unsigned int done;
	int err = 0;

	for (; !err && find_evicted(enclave, &first, last); first += done) {
		if (fatal_signal_pending(current))
			return -EINTR;
		err = load(enclave, first, min(last - first + 1, NSGX_GROUP), NSGX_TO_PREFETCH,
			   &done);
		cond_resched();
	}
	return err == -ENOMEM ? 0 : err;
}

static int augment(struct nsgx_enclave *enclave, pgoff_t index, struct nsgx_page_op *op,
		   unsigned int *done)
{
	int err;

	guard(mutex)(&enclave->lock);

	/* The enclave may give the page any permissions later, so any mapping may cover it. */
	err = nsgx_page_insert(enclave, index, SGX_PAGE_TYPE_REG, VM_ACCESS_FLAGS);
	if (err)
		return err == -EBUSY ? 0 : err;

	op->offset = PFN_PHYS(index);
	err = nsgx_errno(nsgx_call_batch(NSGX_CALL_EAUG, enclave->id, op, 1, done));
	if (err) {
		nsgx_page_erase(enclave, index);
		return err;
	}
	nsgx_page_set_resident(enclave, index, true);
	return 0;
}

/* Adds a page at @index unless there is one. */
int nsgx_page_augment(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_batch batch;
	unsigned int done = 0;
	long err = nsgx_await_page(enclave, index, false);

	if (err || xa_load(&enclave->pages, index))
		return err;
	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EFAULT;
	err = nsgx_epc_reserve(enclave, 1, NSGX_TO_GROW);
	if (err < 0)
		return err;

	err = nsgx_batch_alloc(&batch, 1) ?: augment(enclave, index, batch.ops, &done);
	nsgx_batch_free(&batch);
	nsgx_epc_release(enclave, 1 - done);
	return err;
}
