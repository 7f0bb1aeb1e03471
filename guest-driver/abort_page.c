// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * An enclave seen from outside: reads give all ones, and writes are dropped.
 *
 * Readers get a read-only page of ones. A writer gets the enclave's scratch
 * page for one instruction, under single-step, or for one system call. Task
 * work then unmaps and wipes it. Linux runs task work before it delivers any
 * signal, so no handler or debugger sees our trap flag. If that happens before
 * the instruction has run, it just faults again.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/resume_user_mode.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/task_work.h>
#include <asm/debugreg.h>

#include "mapping.h"

/* A thread's loan of a scratch page. */
struct loan {
	struct callback_head work;
	struct list_head link;
	struct task_struct *task;
	struct nsgx_enclave *enclave;
	bool set_trap_flag;
};

static LIST_HEAD(loans);
static DEFINE_SPINLOCK(loans_lock);
static struct page *ones;

static struct page *alloc_ones(gfp_t gfp)
{
	struct page *page = alloc_page(gfp);

	if (page)
		memset(page_address(page), 0xff, PAGE_SIZE);
	return page;
}

/* From every process, because fork and mremap copy and move page table entries. */
void nsgx_abort_page_unmap(struct nsgx_enclave *enclave)
{
	guard(mutex)(&enclave->scratch_lock);
	unmap_mapping_range(&enclave->mapping, 0, 0, true);
	if (enclave->scratch)
		memset(page_address(enclave->scratch), 0xff, PAGE_SIZE);
}

static void end_loan(struct callback_head *work)
{
	struct loan *loan = container_of(work, struct loan, work);

	if (loan->set_trap_flag)
		task_pt_regs(current)->flags &= ~X86_EFLAGS_TF;
	spin_lock(&loans_lock);
	list_del(&loan->link);
	spin_unlock(&loans_lock);

	nsgx_abort_page_unmap(loan->enclave);
	nsgx_enclave_put(loan->enclave);
	kfree(loan);
	module_put(THIS_MODULE);
}

static int begin_loan(struct nsgx_enclave *enclave, bool from_user_mode)
{
	struct loan *loan = kzalloc(sizeof(*loan), GFP_KERNEL_ACCOUNT);
	struct pt_regs *regs = task_pt_regs(current);

	if (!loan)
		return -ENOMEM;
	init_task_work(&loan->work, end_loan);
	/* A user's instruction has yet to run, so the debug trap sets the work off. */
	if (task_work_add(current, &loan->work, from_user_mode ? TWA_NONE : TWA_RESUME)) {
		kfree(loan);
		return -ESRCH;
	}

	__module_get(THIS_MODULE);
	kref_get(&enclave->ref);
	loan->enclave = enclave;
	loan->task = current;
	if (from_user_mode && !(regs->flags & X86_EFLAGS_TF)) {
		loan->set_trap_flag = true;
		regs->flags |= X86_EFLAGS_TF;
	}
	spin_lock(&loans_lock);
	list_add(&loan->link, &loans);
	spin_unlock(&loans_lock);
	return 0;
}

vm_fault_t nsgx_abort_page_map(struct nsgx_enclave *enclave, struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;

	/* The mapping has pfn_mkwrite, so its default protection is read-only. */
	if (!(vmf->flags & FAULT_FLAG_WRITE))
		return vmf_insert_pfn(vma, vmf->address, page_to_pfn(ones));
	if (current->flags & PF_KTHREAD || vma->vm_mm != current->mm)
		return VM_FAULT_SIGBUS;

	guard(mutex)(&enclave->scratch_lock);
	if (!enclave->scratch)
		enclave->scratch = alloc_ones(GFP_KERNEL_ACCOUNT);
	if (!enclave->scratch)
		return VM_FAULT_OOM;
	if (begin_loan(enclave, vmf->flags & FAULT_FLAG_USER))
		return VM_FAULT_SIGBUS;
	return vmf_insert_pfn_prot(vma, vmf->address, page_to_pfn(enclave->scratch),
				   vm_get_page_prot(vma->vm_flags));
}

static int on_debug_trap(struct notifier_block *block, unsigned long event, void *data)
{
	struct die_args *trap = data;
	struct loan *loan;

	if (event != DIE_DEBUG || !user_mode(trap->regs))
		return NOTIFY_DONE;

	spin_lock(&loans_lock);
	list_for_each_entry(loan, &loans, link) {
		if (loan->task != current)
			continue;
		set_thread_flag(TIF_NOTIFY_RESUME);
		/* Our step raises no signal. A watchpoint that it hit still does. */
		if (loan->set_trap_flag) {
			*(unsigned long *)trap->err &= ~DR_STEP;
			current->thread.virtual_dr6 &= ~DR_STEP;
		}
	}
	spin_unlock(&loans_lock);
	return NOTIFY_DONE;
}

static struct notifier_block debug_trap_notifier = { .notifier_call = on_debug_trap };

int __init nsgx_abort_page_init(void)
{
	ones = alloc_ones(GFP_KERNEL);
	if (!ones)
		return -ENOMEM;
	register_die_notifier(&debug_trap_notifier);
	return 0;
}

void nsgx_abort_page_exit(void)
{
	unregister_die_notifier(&debug_trap_notifier);
	__free_page(ones);
}
