// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Mappings of an enclave. They never hold EPC frames. Their permissions reach
 * the monitor as grants, made when it asks and withdrawn before they change.
 */

#include <linux/mman.h>
#include <linux/personality.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "paging/paging.h"
#include "process/mapping.h"

/* The most that one grant covers, which bounds the time to check its pages. */
#define GRANT_SPAN SZ_256M

/* Whether each page that the enclave has in [start, end) may be mapped with @vm_flags. */
static bool pages_allow(struct nsgx_enclave *enclave, u64 start, u64 end, unsigned long vm_flags)
{
	struct nsgx_page *page;
	unsigned long index;

	if (!nsgx_is(enclave, NSGX_CREATED) || end <= enclave->base ||
	    !(vm_flags & VM_ACCESS_FLAGS))
		return true;

	guard(mutex)(&enclave->lock);
	/* Copies that came ahead allow everything, and a migration's pause must not walk them. */
	if (enclave->arrival_hooks && enclave->arrival_hooks->has_learned_nothing(enclave))
		return true;
	xa_for_each_range(&enclave->pages, index, page,
			  nsgx_index(enclave, max(start, enclave->base)),
			  nsgx_index(enclave, end - 1)) {
		if (vm_flags & VM_ACCESS_FLAGS & ~page->max_access)
			return false;
		cond_resched();
	}
	return true;
}

static bool may_map(struct nsgx_enclave *enclave, u64 start, u64 end, unsigned long vm_flags)
{
	if (current->personality & READ_IMPLIES_EXEC)
		return false;
	if (nsgx_is(enclave, NSGX_INITIALIZED) &&
	    !(nsgx_contains(enclave, start) && nsgx_contains(enclave, end - 1)))
		return false;
	return pages_allow(enclave, start, end, vm_flags);
}

/*
 * Tells the monitor how @vma maps the pages around @address. A mapping that was
 * made before its pages, or moved, can allow more than they do. Such a page
 * gets no grant, and -EFAULT.
 */
int nsgx_grant(struct nsgx_space *space, struct vm_area_struct *vma, unsigned long address)
{
	struct nsgx_grant *grant __free(kfree) = kmalloc(sizeof(*grant), GFP_KERNEL);
	struct nsgx_enclave *enclave = vma->vm_private_data;
	unsigned long access = vma->vm_flags & VM_ACCESS_FLAGS;
	unsigned long span;

	mmap_assert_locked(vma->vm_mm);
	/* A process that finds no room for its view waits for another to end. */
	if (!grant || nsgx_charge_view(enclave, space->name))
		return -ENOMEM;

	for (span = GRANT_SPAN;; span /= 2) {
		if (span < PAGE_SIZE)
			return -EFAULT;
		grant->start = max(vma->vm_start, round_down(address, span));
		grant->end = min(vma->vm_end, round_down(address, span) + span);
		if (pages_allow(enclave, grant->start, grant->end, access))
			break;
	}
	/* An x86 page that can be written or run can be read. */
	grant->permissions = access ? access | VM_READ : 0;
	return nsgx_errno(nsgx_call(NSGX_CALL_GRANT,
				    &(struct nsgx_args){ enclave->id, __pa(grant), space->name }));
}

static int enclave_mprotect(struct vm_area_struct *vma, unsigned long start, unsigned long end,
			    unsigned long vm_flags)
{
	if (!may_map(vma->vm_private_data, start, end, vm_flags))
		return -EACCES;
	/* No new grant can be made until the caller has finished and dropped mmap_lock. */
	if ((vma->vm_flags ^ vm_flags) & VM_ACCESS_FLAGS)
		nsgx_withdraw_grants(vma->vm_mm, start, end);
	return 0;
}

static void enclave_close(struct vm_area_struct *vma)
{
	nsgx_withdraw_grants(vma->vm_mm, vma->vm_start, vma->vm_end);
}

/* A touch from outside the enclave. As on Linux, it adds a page where there is none. */
static vm_fault_t enclave_fault(struct vm_fault *vmf)
{
	struct nsgx_enclave *enclave = vmf->vma->vm_private_data;
	vm_fault_t mapped = nsgx_stand_in_map(vmf);
	int err;

	if (mapped)
		return mapped;
	if (!nsgx_contains(enclave, vmf->address))
		return VM_FAULT_SIGBUS;
	/* We hold mmap_lock, and a sub-host may stall for any time. */
	err = nsgx_page_augment(enclave, nsgx_index(enclave, vmf->address), false);
	if (err == -EAGAIN || err == -ENOMEM)
		return nsgx_fault_again(vmf, true);
	if (err ||
	    !pages_allow(enclave, vmf->address, vmf->address + PAGE_SIZE, vmf->vma->vm_flags))
		return VM_FAULT_SIGBUS;
	return nsgx_abort_page_map(enclave, vmf);
}

static int debug_call(struct nsgx_enclave *enclave, u32 call, u64 offset, void *bytes, int length)
{
	for (;;) {
		struct nsgx_args args = { enclave->id, offset, __pa(bytes), length };
		u32 status = nsgx_call(call, &args);
		int err;

		if (status != NSGX_STATUS_NOT_RESIDENT && status != NSGX_REFUSAL_UNLEARNED)
			return nsgx_errno(status);
		err = fatal_signal_pending(current) ? -EINTR :
						      nsgx_page_load(enclave, PHYS_PFN(offset));
		if (err)
			return err;
	}
}

/* For ptrace and /proc/PID/mem. It stops at the end of a page, and Linux asks again. */
static int enclave_access(struct vm_area_struct *vma, unsigned long address, void *buffer,
			  int length, int write)
{
	void *bytes __free(kfree) = NULL;
	struct nsgx_enclave *enclave = vma->vm_private_data;
	int done = nsgx_stand_in_access(vma, address, buffer, length, write);
	int err;

	if (done)
		return done;
	if (!nsgx_contains(enclave, address) || !(enclave->attributes & SGX_ATTR_DEBUG))
		return -EFAULT;
	length = min_t(int, length, PAGE_SIZE - offset_in_page(address));
	bytes = write ? kmemdup(buffer, length, GFP_KERNEL) : kzalloc(length, GFP_KERNEL);
	if (!bytes)
		return -ENOMEM;

	scoped_guard(mutex, &enclave->lock)
		nsgx_gather_flush(enclave);
	err = debug_call(enclave, write ? NSGX_CALL_EDBGWR : NSGX_CALL_EDBGRD,
			 address - enclave->base, bytes, length);
	if (err)
		return err;
	if (!write)
		memcpy(buffer, bytes, length);
	return length;
}

static const struct vm_operations_struct mapping_operations = {
	.close = enclave_close,
	.mprotect = enclave_mprotect,
	.fault = enclave_fault,
	.pfn_mkwrite = enclave_fault,
	.access = enclave_access,
};

struct nsgx_enclave *nsgx_enclave_of(const struct vm_area_struct *vma)
{
	return vma && vma->vm_ops == &mapping_operations ? vma->vm_private_data : NULL;
}

int nsgx_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (!may_map(file->private_data, vma->vm_start, vma->vm_end, vma->vm_flags))
		return -EACCES;
	vm_flags_set(vma, VM_IO | VM_PFNMAP | VM_DONTDUMP | VM_DONTEXPAND);
	vma->vm_private_data = file->private_data;
	vma->vm_ops = &mapping_operations;
	return 0;
}

struct nsgx_enclave *nsgx_enclave_of_file(const struct file *file)
{
	return file && file->f_op->mmap == nsgx_mmap ? file->private_data : NULL;
}

unsigned long nsgx_get_unmapped_area(struct file *file, unsigned long address,
				     unsigned long length, unsigned long pgoff,
				     unsigned long flags)
{
	/* There is no copying an enclave on write. */
	if ((flags & MAP_TYPE) == MAP_PRIVATE)
		return -EINVAL;
	return mm_get_unmapped_area(current->mm, file, address, length, pgoff, flags);
}
