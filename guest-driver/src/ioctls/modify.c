// SPDX-License-Identifier: GPL-2.0 OR MIT
/* SGX2's ioctls on a running enclave: EMODPR, EMODT and EREMOVE. */

#include <linux/sched/signal.h>
#include <linux/uaccess.h>
#include <uapi/asm/sgx.h>

#include "ioctls/ioctls.h"
#include "process/mapping.h"

/* One call applied to each page of a range. The last two fields are its outcome. */
struct change {
	u32 call;
	u64 flags;
	u64 offset;
	u64 length;
	u64 count;
	u32 sgx_error;
};

/* Linux's rules, which are stricter than the leaves'. */
static int check_page(const struct change *change, const struct nsgx_page *page)
{
	if (!page)
		return -EFAULT;
	if (change->call == NSGX_CALL_EREMOVE)
		return page->type == SGX_PAGE_TYPE_TRIM ? 0 : -EPERM;
	if (change->flags == SGX_SECINFO_TRIM && page->type == SGX_PAGE_TYPE_TCS)
		return 0;
	if (page->type != SGX_PAGE_TYPE_REG)
		return -EINVAL;
	if (change->flags == SGX_SECINFO_TCS && ~page->max_access & (VM_READ | VM_WRITE))
		return -EPERM;
	return 0;
}

static void record(struct nsgx_enclave *enclave, const struct change *change, pgoff_t index)
{
	struct nsgx_page *page = xa_load(&enclave->pages, index);

	if (change->call == NSGX_CALL_EREMOVE) {
		nsgx_page_erase(enclave, index);
	} else if (change->call == NSGX_CALL_EMODT) {
		page->type = change->flags >> 8;
		if (page->type == SGX_PAGE_TYPE_TCS)
			page->max_access = VM_READ | VM_WRITE;
	}
}

static int change_some(struct nsgx_enclave *enclave, struct change *change,
		       struct nsgx_batch *batch)
{
	unsigned int limit = min(PHYS_PFN(change->length - change->count), batch->capacity);
	pgoff_t first = PHYS_PFN(change->offset + change->count);
	unsigned int count, done, i;
	u32 status;
	int err;

	/* A batch stays within one group, so that it has only one to wait for. */
	limit = min(limit, NSGX_GROUP - first % NSGX_GROUP);
	err = nsgx_await_page(enclave, first, false);
	if (err)
		return err;

	guard(mutex)(&enclave->lock);

	for (count = 0; count < limit; count++) {
		err = check_page(change, xa_load(&enclave->pages, first + count));
		if (err)
			break;
		batch->ops[count].offset = PFN_PHYS(first + count);
		batch->ops[count].flags = change->flags;
	}

	status = nsgx_call_batch(change->call, enclave->id, batch->ops, count, &done);

	for (i = 0; i < done; i++)
		record(enclave, change, first + i);
	if (change->call == NSGX_CALL_EREMOVE)
		nsgx_backing_drop(enclave, first, done);
	change->count += PFN_PHYS(done);

	if (!status)
		return err;
	if (nsgx_errno(status) == -EAGAIN)
		return -EAGAIN;
	change->sgx_error = nsgx_sgx_error(status);
	return change->call == NSGX_CALL_EREMOVE ? -EPERM : -EFAULT;
}

static int apply(struct nsgx_enclave *enclave, struct change *change)
{
	struct nsgx_batch batch;
	int err = nsgx_batch_alloc(&batch, PHYS_PFN(change->length));

	while (!err && change->count < change->length) {
		err = fatal_signal_pending(current) ? -EINTR : change_some(enclave, change, &batch);
		/* Wait for a migration. After a signal, runtimes go on from the count. */
		if (err == -EAGAIN && !schedule_timeout_interruptible(1))
			err = 0;
		cond_resched();
	}
	nsgx_batch_free(&batch);
	return err;
}

long nsgx_ioctl_restrict_permissions(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_restrict_permissions request;
	struct change change;
	int err;

	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (!nsgx_range_is_valid(enclave, request.offset, request.length) ||
	    request.result || request.count ||
	    request.permissions & ~SGX_SECINFO_PERMISSION_MASK ||
	    (request.permissions & (SGX_SECINFO_R | SGX_SECINFO_W)) == SGX_SECINFO_W)
		return -EINVAL;

	change = (struct change){ NSGX_CALL_EMODPR, request.permissions,
				  request.offset, request.length };
	err = apply(enclave, &change);
	request.count = change.count;
	request.result = change.sgx_error;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : err;
}

long nsgx_ioctl_modify_types(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_modify_types request;
	struct change change;
	int err;

	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (!nsgx_range_is_valid(enclave, request.offset, request.length) ||
	    request.result || request.count ||
	    (request.page_type != SGX_PAGE_TYPE_TCS && request.page_type != SGX_PAGE_TYPE_TRIM))
		return -EINVAL;

	change = (struct change){ NSGX_CALL_EMODT, request.page_type << 8,
				  request.offset, request.length };
	err = apply(enclave, &change);
	request.count = change.count;
	request.result = change.sgx_error;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : err;
}

long nsgx_ioctl_remove_pages(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_remove_pages request;
	struct change change;
	int err;

	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (!nsgx_range_is_valid(enclave, request.offset, request.length) || request.count)
		return -EINVAL;

	change = (struct change){ NSGX_CALL_EREMOVE, NSGX_PAGE_FLAG_ONLY_TRIMMED,
				  request.offset, request.length };
	err = apply(enclave, &change);
	/* The next touch from outside must fault, and add a page again. */
	if (change.count)
		nsgx_abort_page_unmap(enclave);
	request.count = change.count;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : err;
}
