// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The ioctls that build an enclave: ECREATE, EADD with EEXTEND, and EINIT. */

#include <linux/file.h>
#include <linux/sched/signal.h>
#include <linux/shmem_fs.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <uapi/asm/sgx.h>

#include "ioctls/ioctls.h"
#include "paging/paging.h"

#define ALL_CHUNKS	0xffff
#define VENDOR_INTEL	0x8086
/* A longer request is worth a round trip of its own, which spares the copy. */
#define MOST_TO_GATHER	SZ_64K

/* The three encodings of read, write and execute are used as one. */
static_assert(SGX_SECINFO_R == VM_READ && SGX_SECINFO_W == VM_WRITE && SGX_SECINFO_X == VM_EXEC);

static int create(struct nsgx_enclave *enclave, const struct sgx_secs *secs)
{
	struct nsgx_args args = { __pa(secs) };
	struct file *backing;
	int err;

	if (!is_power_of_2(secs->size))
		return -EINVAL;
	backing = shmem_file_setup("nestedsgx", secs->size, VM_NORESERVE);
	if (IS_ERR(backing))
		return PTR_ERR(backing);

	err = nsgx_enclave_own(enclave) ?: nsgx_errno(nsgx_call(NSGX_CALL_ECREATE, &args));
	if (err) {
		nsgx_enclave_disown(enclave);
		fput(backing);
		return err;
	}

	enclave->id = args.rcx;
	enclave->base = secs->base;
	enclave->size = secs->size;
	enclave->attributes = secs->attributes;
	enclave->xfrm = secs->xfrm;
	enclave->backing = backing;
	nsgx_enclave_publish(enclave);
	return 0;
}

long nsgx_ioctl_create(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_create request;
	struct sgx_secs *secs;
	int err;

	if (nsgx_is(enclave, NSGX_CREATED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	secs = memdup_user(u64_to_user_ptr(request.src), sizeof(*secs));
	if (IS_ERR(secs))
		return PTR_ERR(secs);

	err = create(enclave, secs);
	kfree(secs);
	return err;
}

static bool secinfo_is_valid(const struct sgx_secinfo *secinfo)
{
	u64 access = secinfo->flags & SGX_SECINFO_PERMISSION_MASK;

	if (memchr_inv(secinfo->reserved, 0, sizeof(secinfo->reserved)))
		return false;
	if (secinfo->flags == SGX_SECINFO_TCS)
		return true;
	return secinfo->flags == (SGX_SECINFO_REG | access) &&
	       (access & (SGX_SECINFO_R | SGX_SECINFO_W)) != SGX_SECINFO_W;
}

/*
 * Takes hold of up to @count pages at @source, and returns how many. A file on
 * a noexec mount must not become code by way of an enclave.
 */
static long get_source(unsigned long source, unsigned long count, struct page **pages)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	unsigned long end = source;
	long got = -EFAULT;

	if (mmap_read_lock_killable(mm))
		return -EINTR;
	while (PHYS_PFN(end - source) < count && (vma = vma_lookup(mm, end))) {
		if (!(vma->vm_flags & VM_MAYEXEC)) {
			got = -EACCES;
			break;
		}
		end = vma->vm_end;
	}
	if (end != source) {
		got = get_user_pages(source, min(count, PHYS_PFN(end - source)), 0, pages);
		if (got <= 0)
			got = -EFAULT;
	}
	mmap_read_unlock(mm);
	return got;
}

static int record_page(struct nsgx_enclave *enclave, const struct nsgx_page_op *op)
{
	u8 type = op->flags >> 8;
	u8 access = type == SGX_PAGE_TYPE_TCS ? VM_READ | VM_WRITE : op->flags & VM_ACCESS_FLAGS;

	return nsgx_page_insert(enclave, PHYS_PFN(op->offset), type, access);
}

/* Adds the @count pages of @sources from @next on, and says in @done how many went in. */
static int add_batch(struct nsgx_enclave *enclave, struct nsgx_page_op *ops, struct page **sources,
		     unsigned int count, struct nsgx_page_op next, bool may_gather,
		     unsigned int *done)
{
	unsigned int queued = 0, added = 0, i;
	int err = 0, refusal;

	guard(mutex)(&enclave->lock);

	for (i = 0; i < count; i++, next.offset += PAGE_SIZE) {
		err = record_page(enclave, &next);
		if (err)
			break;
		/* The order of the pages is part of the measurement. */
		if (may_gather && !queued && nsgx_gather(enclave, &next, sources[i])) {
			++*done;
			continue;
		}
		next.address = PFN_PHYS(page_to_pfn(sources[i]));
		ops[queued++] = next;
	}
	if (!queued)
		return enclave->gather_error ?: err;

	refusal = nsgx_gather_flush(enclave) ?:
		  nsgx_errno(nsgx_call_batch(NSGX_CALL_EADD, enclave->id, ops, queued, &added));
	for (i = 0; i < added; i++)
		nsgx_page_set_resident(enclave, PHYS_PFN(ops[i].offset), true);
	for (; i < queued; i++)
		nsgx_page_erase(enclave, PHYS_PFN(ops[i].offset));
	*done += added;
	return refusal ?: err;
}

/* One batch's worth of @request, from its count on. */
static int add_some(struct nsgx_enclave *enclave, struct sgx_enclave_add_pages *request,
		    u64 secinfo_flags, struct nsgx_batch *batch)
{
	struct nsgx_page_op next = {
		.flags = secinfo_flags,
		.chunks = request->flags & SGX_PAGE_MEASURE ? ALL_CHUNKS : 0,
	};
	unsigned long left = PHYS_PFN(request->length - request->count);
	/* This comes before any reservation: the source may be a file whose server never answers. */
	long got = get_source(request->src + request->count, min(left, batch->capacity),
			      batch->pages);
	unsigned int added = 0;
	int err = 0;

	if (got < 0)
		return got;
	while (!err && added < got) {
		long reserved = nsgx_epc_reserve(enclave, got - added, NSGX_TO_GROW);
		unsigned int done = 0;

		if (reserved < 0) {
			err = reserved;
			break;
		}
		next.offset = request->offset + request->count;
		err = add_batch(enclave, batch->ops, batch->pages + added, reserved, next,
				request->length <= MOST_TO_GATHER, &done);
		nsgx_epc_unreserve(enclave, reserved, done);
		added += done;
		request->count += PFN_PHYS(done);
		cond_resched();
	}
	release_pages(batch->pages, got);
	/* Loaders know only Linux's error. */
	return err == -EDQUOT ? -ENOMEM : err;
}

long nsgx_ioctl_add_pages(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_add_pages request;
	struct sgx_secinfo secinfo;
	struct nsgx_batch batch;
	int err;

	if (!nsgx_is(enclave, NSGX_CREATED) || nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (!PAGE_ALIGNED(request.src) ||
	    !nsgx_range_is_valid(enclave, request.offset, request.length))
		return -EINVAL;
	if (copy_from_user(&secinfo, u64_to_user_ptr(request.secinfo), sizeof(secinfo)))
		return -EFAULT;
	if (!secinfo_is_valid(&secinfo))
		return -EINVAL;

	request.count = 0;
	err = nsgx_batch_alloc(&batch, PHYS_PFN(request.length));
	while (!err && request.count < request.length && !signal_pending(current))
		err = add_some(enclave, &request, secinfo.flags, &batch);
	nsgx_batch_free(&batch);

	/* A signal gives a short count, as it does in write(2). */
	if (!err && !request.count)
		err = -ERESTARTSYS;
	return copy_to_user(argument, &request, sizeof(request)) ? -EFAULT : err;
}

static int init(struct nsgx_enclave *enclave, const struct sgx_sigstruct *sigstruct)
{
	const struct sgx_sigstruct_body *body = &sigstruct->body;
	u64 allowed = SGX_ATTR_UNPRIV_MASK | (enclave->may_provision ? SGX_ATTR_PROVISIONKEY : 0);
	u32 status;
	int err;

	if (sigstruct->header.vendor && sigstruct->header.vendor != VENDOR_INTEL)
		return -EINVAL;
	if (enclave->attributes & ~allowed)
		return -EACCES;
	/* The signer insists on something that this machine does not have. */
	if (body->attributes & body->attributes_mask & ~nsgx_machine.attributes.flags ||
	    body->xfrm & body->xfrm_mask & ~nsgx_machine.attributes.xfrm ||
	    body->miscselect & body->misc_mask & ~nsgx_machine.miscselect)
		return -EINVAL;

	scoped_guard(mutex, &enclave->lock)
		err = nsgx_gather_end(enclave);
	if (err)
		return err;
	status = nsgx_call(NSGX_CALL_EINIT, &(struct nsgx_args){ enclave->id, __pa(sigstruct) });
	WRITE_ONCE(enclave->einit_error, nsgx_sgx_error(status));
	if (status)
		return enclave->einit_error ? -EPERM : nsgx_errno(status);

	set_bit(NSGX_INITIALIZED, &enclave->flags);
	return 0;
}

long nsgx_ioctl_init(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_init request;
	struct sgx_sigstruct *sigstruct;
	int err;

	if (!nsgx_is(enclave, NSGX_CREATED) || nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	sigstruct = memdup_user(u64_to_user_ptr(request.sigstruct), sizeof(*sigstruct));
	if (IS_ERR(sigstruct))
		return PTR_ERR(sigstruct);

	err = init(enclave, sigstruct);
	kfree(sigstruct);
	return err;
}
