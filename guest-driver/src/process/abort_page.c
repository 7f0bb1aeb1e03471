// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * An enclave seen from outside: reads give all ones, and writes are dropped.
 *
 * Readers get a read-only page of ones. A writer gets the enclave's scratch
 * page for one instruction, under single-step, or for one system call. Task
 * work then unmaps and wipes it. Linux runs task work before it delivers any
 * signal, so no handler or debugger sees our trap flag. If that happens before
 * the instruction has run, it just faults again.
 *
 * The writer's other threads share its page tables, so they are kept out of
 * user mode for that one instruction: see siblings.c.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <asm/debugreg.h>

#include "base/thread_work.h"
#include "process/mapping.h"

/* A thread's loan of a scratch page. */
struct loan {
	struct callback_head work;
	struct list_head link;
	struct task_struct *task;
	struct nsgx_enclave *enclave;
	/* For one instruction, not for a system call. */
	bool stepping;
	bool set_trap_flag;
	struct nsgx_step step;
};

static LIST_HEAD(loans);
static DEFINE_SPINLOCK(loans_lock);
static struct page *ones;

struct page *nsgx_alloc_ones(gfp_t gfp)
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
	nsgx_abort_page_unmap(loan->enclave);

	spin_lock(&loans_lock);
	list_del(&loan->link);
	spin_unlock(&loans_lock);
	if (loan->stepping)
		nsgx_step_end(&loan->step);

	nsgx_enclave_put(loan->enclave);
	kfree(loan);
	module_put(THIS_MODULE);
}

/* An instruction or a system call may fault more than once. */
static struct loan *find_loan(const struct nsgx_enclave *enclave, bool stepping)
{
	struct loan *loan, *found = NULL;

	spin_lock(&loans_lock);
	list_for_each_entry(loan, &loans, link) {
		if (loan->task == current && loan->enclave == enclave && loan->stepping == stepping)
			found = loan;
	}
	spin_unlock(&loans_lock);
	return found;
}

static struct loan *begin_loan(struct nsgx_enclave *enclave, bool stepping)
{
	struct loan *loan = kzalloc(sizeof(*loan), GFP_KERNEL_ACCOUNT);
	struct pt_regs *regs = task_pt_regs(current);
	int err;

	if (!loan)
		return ERR_PTR(-ENOMEM);
	err = stepping ? nsgx_step_begin(&loan->step, enclave) : 0;
	if (!err) {
		err = nsgx_thread_work_add(current, &loan->work, end_loan);
		if (err && stepping)
			nsgx_step_end(&loan->step);
	}
	if (err) {
		kfree(loan);
		return ERR_PTR(err);
	}

	__module_get(THIS_MODULE);
	kref_get(&enclave->ref);
	loan->task = current;
	loan->enclave = enclave;
	loan->stepping = stepping;
	loan->set_trap_flag = stepping && !(regs->flags & X86_EFLAGS_TF);
	spin_lock(&loans_lock);
	list_add(&loan->link, &loans);
	spin_unlock(&loans_lock);
	/* An instruction has yet to run, so it is left to the debug trap to set the work off. */
	if (stepping)
		regs->flags |= X86_EFLAGS_TF;
	else
		nsgx_thread_work_notify(current);
	return loan;
}

/* Has Linux repeat the fault after a pause, in which the thread holds no lock if it can. */
vm_fault_t nsgx_fault_again(struct vm_fault *vmf, bool stay_in_kernel)
{
	bool unlock = stay_in_kernel && vmf->flags & FAULT_FLAG_ALLOW_RETRY &&
		      !(vmf->flags & FAULT_FLAG_RETRY_NOWAIT);

	if (unlock)
		release_fault_lock(vmf);
	schedule_timeout_killable(1);
	/* Without VM_FAULT_NOPAGE, the caller of pfn_mkwrite would make the ones writable. */
	return VM_FAULT_NOPAGE | (unlock ? VM_FAULT_RETRY : 0);
}

vm_fault_t nsgx_abort_page_map(struct nsgx_enclave *enclave, struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	bool stepping = vmf->flags & FAULT_FLAG_USER;
	struct loan *loan;

	/* The mapping has pfn_mkwrite, so its default protection is read-only. */
	if (!(vmf->flags & FAULT_FLAG_WRITE)) {
		guard(mutex)(&enclave->scratch_lock);
		return vmf_insert_pfn(vma, vmf->address, page_to_pfn(ones));
	}
	if (current->flags & PF_KTHREAD || vma->vm_mm != current->mm)
		return VM_FAULT_SIGBUS;

	/* The way through user mode takes this thread to where it waits for a sibling's step. */
	if (nsgx_other_step(enclave))
		return nsgx_fault_again(vmf, false);
	loan = find_loan(enclave, stepping) ?: begin_loan(enclave, stepping);
	if (IS_ERR(loan))
		return loan == ERR_PTR(-EBUSY) ? nsgx_fault_again(vmf, false) :
						 vmf_error(PTR_ERR(loan));
	/* That way could end the loan, and so let the siblings start over. */
	if (stepping && !nsgx_hold_siblings() && time_before(jiffies, loan->step.deadline))
		return nsgx_fault_again(vmf, true);

	guard(mutex)(&enclave->scratch_lock);
	if (!enclave->scratch)
		enclave->scratch = nsgx_alloc_ones(GFP_KERNEL_ACCOUNT);
	if (!enclave->scratch)
		return VM_FAULT_OOM;
	zap_vma_ptes(vma, vmf->address, PAGE_SIZE);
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
		nsgx_thread_work_notify(current);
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
	ones = nsgx_alloc_ones(GFP_KERNEL);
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
