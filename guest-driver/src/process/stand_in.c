// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * A place for CRIU's code. To dump a process, CRIU writes a system call over the
 * start of its lowest executable mapping, runs it, and puts the old bytes back.
 * With Gramine that mapping is the enclave's.
 *
 * So while an enclave is offered, the first bytes of each executable mapping of
 * it are ordinary memory to a privileged debugger, and to code outside the
 * enclave. They start as all ones. The enclave's own pages are not involved.
 */

#include <linux/capability.h>

#include "process/mapping.h"

/* CRIU uses 16: the instructions, and the name of a file. */
#define STAND_IN_BYTES 64

static bool is_at_start(const struct vm_area_struct *vma, unsigned long address)
{
	return vma->vm_flags & VM_EXEC && address - vma->vm_start < STAND_IN_BYTES;
}

void nsgx_stand_in_allow(struct nsgx_enclave *enclave)
{
	guard(mutex)(&enclave->scratch_lock);
	enclave->offers++;
}

void nsgx_stand_in_end(struct nsgx_enclave *enclave)
{
	guard(mutex)(&enclave->scratch_lock);
	if (--enclave->offers || !enclave->stand_in)
		return;
	unmap_mapping_range(&enclave->mapping, 0, 0, true);
	__free_page(enclave->stand_in);
	enclave->stand_in = NULL;
}

/* As vm_operations_struct.access, but 0 for bytes that have no stand-in. */
int nsgx_stand_in_access(struct vm_area_struct *vma, unsigned long address, void *buffer,
			 int length, int write)
{
	struct nsgx_enclave *enclave = vma->vm_private_data;
	void *bytes;

	guard(mutex)(&enclave->scratch_lock);
	if (!enclave->offers || !is_at_start(vma, address) || !capable(CAP_SYS_ADMIN))
		return 0;
	if (!enclave->stand_in) {
		enclave->stand_in = nsgx_alloc_ones(GFP_KERNEL);
		if (!enclave->stand_in)
			return -ENOMEM;
		unmap_mapping_range(&enclave->mapping, 0, 0, true);
	}
	bytes = page_address(enclave->stand_in) + offset_in_page(address);
	length = min_t(int, length, STAND_IN_BYTES - offset_in_page(address));
	memcpy(write ? bytes : buffer, write ? buffer : bytes, length);
	return length;
}

/* 0 if the fault is not for the stand-in, which is mapped read-only. */
vm_fault_t nsgx_stand_in_map(struct vm_fault *vmf)
{
	struct nsgx_enclave *enclave = vmf->vma->vm_private_data;

	guard(mutex)(&enclave->scratch_lock);
	if (!enclave->stand_in || vmf->flags & FAULT_FLAG_WRITE ||
	    !is_at_start(vmf->vma, vmf->address))
		return 0;
	return vmf_insert_pfn(vmf->vma, vmf->address, page_to_pfn(enclave->stand_in));
}
