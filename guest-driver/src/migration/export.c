// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The source's side of a migration: copies of pages, and descriptions of their groups. */

#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration/migration.h"
#include "pager/pager.h"
#include "paging/paging.h"

static void list_from_cursor(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	struct nestedsgx_pages *request = &transfer->request;
	unsigned long index = PHYS_PFN(request->cursor);
	unsigned long end = PHYS_PFN(min(request->end, enclave->size));
	unsigned int count = 0;

	for (; count < request->count && index < end; index++) {
		if (!xa_find(&enclave->pages, &index, end - 1, XA_PRESENT)) {
			index = end;
			break;
		}
		transfer->entries[count++].offset = PFN_PHYS(index);
	}
	request->count = count;
	request->cursor = PFN_PHYS(index);
}

/* Puts an evicted page where its copy will go, for the monitor to open and seal again. */
static int supply(struct nsgx_enclave *enclave, struct nsgx_page_op *op, struct page *to)
{
	pgoff_t index = PHYS_PFN(op->offset);
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	if (!nsgx_is_evicted(enclave, index) && !(page && page->staged))
		return 0;
	op->flags |= page->form | NSGX_FORM_SUPPLIED;
	memcpy(op->tag, page->tag, sizeof(op->tag));
	return page->form & NSGX_FORM_ZERO ? 0 : nsgx_backing_read(enclave, index, to);
}

/*
 * Evicted pages are fetched only once the monitor has shown that it wants them.
 * Paging goes on meanwhile, and is stopped only for what it spoiled.
 */
enum attempt {
	AS_THEY_ARE,
	WITH_EVICTED,
	WITH_PAGING_STOPPED,
};

static bool is_due(const struct nestedsgx_sealed_page *entry, enum attempt attempt)
{
	return attempt == AS_THEY_ARE || entry->status == NSGX_STATUS_NOT_RESIDENT ||
	       nsgx_sgx_error(entry->status) == NSGX_SGX_MAC_COMPARE_FAIL;
}

/* One round trip, for the entries that are due from @first up to @end. */
static int export_some(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer,
		       struct nsgx_page_op *ops, unsigned int first, unsigned int end,
		       enum attempt attempt)
{
	struct nsgx_page_op *op = ops;
	unsigned int i;
	u32 status;
	int err;

	for (i = first; i < end; i++) {
		if (!is_due(&transfer->entries[i], attempt))
			continue;
		*op = (struct nsgx_page_op){
			.offset = transfer->entries[i].offset,
			.address = PFN_PHYS(page_to_pfn(transfer->pages[i])),
		};
		if (transfer->request.flags & NESTEDSGX_PAGES_MAY_BE_CLEAR)
			op->flags = NSGX_FORM_MAY_BE_CLEAR;
		err = 0;
		if (attempt == WITH_PAGING_STOPPED) {
			err = supply(enclave, op, transfer->pages[i]);
		} else if (attempt == WITH_EVICTED) {
			guard(mutex)(&enclave->lock);
			err = supply(enclave, op, transfer->pages[i]);
		}
		if (err)
			return err;
		op++;
	}
	if (op == ops)
		return 0;

	status = nsgx_call(NSGX_MIGRATE_EXPORT,
			   &(struct nsgx_args){ enclave->id, __pa(ops), op - ops });
	if (status)
		return nsgx_refusal(status, &transfer->request.status);

	for (i = first, op = ops; i < end; i++) {
		struct nestedsgx_sealed_page *entry = &transfer->entries[i];

		if (!is_due(entry, attempt))
			continue;
		*entry = (struct nestedsgx_sealed_page){ op->offset, .status = op->result };
		if (!op->result) {
			entry->form = op->flags;
			memcpy(entry->tag, op->tag, sizeof(entry->tag));
		}
		op++;
	}
	return 0;
}

/* True if some of the entries are still far. A bad copy is fetched again as a thread's would be. */
static bool unstage(struct nsgx_enclave *enclave, struct nestedsgx_sealed_page *entries,
		    unsigned int count)
{
	bool again = false;

	for (unsigned int i = 0; i < count; i++) {
		pgoff_t index = PHYS_PFN(entries[i].offset);

		nsgx_copy_unstage(enclave, index);
		if (!nsgx_is_far(enclave, index) || !is_due(&entries[i], WITH_PAGING_STOPPED))
			continue;
		if (entries[i].status != NSGX_STATUS_NOT_RESIDENT)
			nsgx_want(enclave, index, NSGX_WANT_RESIDENT);
		entries[i].status = NSGX_STATUS_NOT_RESIDENT;
		again = true;
	}
	return again;
}

/* A split enclave's pager brings its far pages as far as the backing file. */
static int export_far(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer,
		      struct nsgx_page_op *ops, unsigned int first, unsigned int end)
{
	bool again = true;
	int err = 0;

	while (!err && again) {
		err = nsgx_await_staged(enclave, transfer->entries + first, end - first);

		guard(mutex)(&enclave->lock);
		if (!err)
			err = export_some(enclave, transfer, ops, first, end, WITH_PAGING_STOPPED);
		again = unstage(enclave, transfer->entries + first, end - first);
	}
	return err;
}

static int export_all(struct nsgx_enclave *enclave, struct nsgx_transfer *transfer)
{
	unsigned int count = transfer->request.count, first, end;
	struct nsgx_batch batch;
	int err;

	if (!count)
		return 0;
	err = nsgx_batch_alloc(&batch, count);
	for (first = 0; !err && first < count; first = end) {
		end = min(first + batch.capacity, count);
		err = export_some(enclave, transfer, batch.ops, first, end, AS_THEY_ARE);
		if (!err && nsgx_pager_hooks(enclave)) {
			err = export_far(enclave, transfer, batch.ops, first, end);
			continue;
		}
		err = err ?: export_some(enclave, transfer, batch.ops, first, end, WITH_EVICTED);
		if (!err) {
			guard(mutex)(&enclave->lock);
			err = export_some(enclave, transfer, batch.ops, first, end,
					  WITH_PAGING_STOPPED);
		}
		cond_resched();
	}
	nsgx_batch_free(&batch);
	return err;
}

long nsgx_ioctl_export(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nsgx_transfer transfer;
	struct nestedsgx_pages *request = &transfer.request;
	int err = nsgx_transfer_begin(&transfer, argument, true);

	if (!err && nsgx_is_lost(enclave))
		err = -ENOTRECOVERABLE;
	if (!err) {
		if (request->flags & NESTEDSGX_PAGES_FROM_CURSOR)
			list_from_cursor(enclave, &transfer);
		request->status = 0;
		err = export_all(enclave, &transfer);
		/* A call that is interrupted is made again, from the same cursor. */
		if (err != -EINTR &&
		    (copy_to_user(u64_to_user_ptr(request->entries), transfer.entries,
				  request->count * sizeof(*transfer.entries)) ||
		     copy_to_user(argument, request, sizeof(*request))))
			err = -EFAULT;
	}
	nsgx_transfer_end(&transfer, true);
	return err;
}

long nsgx_ioctl_changes(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nestedsgx_changes *request __free(kfree) = kmalloc(sizeof(*request), GFP_KERNEL);
	struct nsgx_args args;
	int err;

	if (!request)
		return -ENOMEM;
	if (copy_from_user(request, argument, sizeof(*request)))
		return -EFAULT;
	if (request->reserved)
		return -EINVAL;
	args = (struct nsgx_args){ enclave->id, request->changed.first, __pa(&request->changed) };
	err = nsgx_refusal(nsgx_call(NSGX_MIGRATE_CHANGES, &args), &request->status);
	return copy_to_user(argument, request, sizeof(*request)) ? -EFAULT : err;
}

int nsgx_describe(struct nsgx_enclave *enclave, struct nestedsgx_group *request)
{
	struct nsgx_description *description = (void *)request->description;
	struct nsgx_args args = { enclave->id, request->group, __pa(description) };
	int err = nsgx_refusal(nsgx_call(NSGX_MIGRATE_DESCRIBE, &args), &request->status);

	if (err)
		return err;
	request->group = description->group;

	guard(mutex)(&enclave->lock);
	for (unsigned int i = 0; i < NSGX_GROUP; i++) {
		struct nsgx_page *page = xa_load(&enclave->pages, request->group * NSGX_GROUP + i);

		request->max_access[i] = page ? page->max_access : 0;
	}
	return 0;
}
