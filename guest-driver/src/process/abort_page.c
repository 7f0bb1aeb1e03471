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
 * user mode for that one instruction.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/task_work.h>
#include <asm/debugreg.h>

#include "process/mapping.h"

/* The instruction may itself be waiting for a thread that we hold, through userfaultfd. */
#define LONGEST_HOLD (10 * HZ)

/* A thread's loan of a scratch page. */
struct loan {
	struct callback_head work;
	struct list_head link;
	struct task_struct *task;
	struct nsgx_enclave *enclave;
	struct mm_struct *mm;
	u64 serial;
	/* For one instruction, not for a system call. */
	bool stepping;
	bool set_trap_flag;
};

static LIST_HEAD(loans);
static DEFINE_SPINLOCK(loans_lock);
static u64 last_serial;
static DECLARE_WAIT_QUEUE_HEAD(loan_ended);
/* The task work of each thread that has yet to reach hold(), by its task. */
static DEFINE_XARRAY(holds);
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

/* The serial of a step that another thread is taking in our process or in @enclave, or 0. */
static u64 rival_step_locked(const struct nsgx_enclave *enclave)
{
	struct loan *loan;

	list_for_each_entry(loan, &loans, link) {
		if (loan->stepping && loan->task != current &&
		    (loan->mm == current->mm || loan->enclave == enclave))
			return loan->serial;
	}
	return 0;
}

static u64 sibling_step(void)
{
	u64 serial;

	spin_lock(&loans_lock);
	serial = rival_step_locked(NULL);
	spin_unlock(&loans_lock);
	return serial;
}

static void hold(struct callback_head *work)
{
	u64 step;

	kfree(xa_erase(&holds, (unsigned long)current));
	while ((step = sibling_step()) &&
	       wait_event_killable_timeout(loan_ended, sibling_step() != step, LONGEST_HOLD) > 0)
		;
	module_put(THIS_MODULE);
}

static void ask_to_hold(struct task_struct *thread)
{
	struct callback_head *work = kmalloc(sizeof(*work), GFP_ATOMIC);

	if (!work || xa_insert(&holds, (unsigned long)thread, work, GFP_ATOMIC)) {
		kfree(work);
		return;
	}
	__module_get(THIS_MODULE);
	init_task_work(work, hold);
	if (task_work_add(thread, work, TWA_RESUME)) {
		kfree(xa_erase(&holds, (unsigned long)thread));
		module_put(THIS_MODULE);
	}
}

static void hold_siblings(void)
{
	struct task_struct *thread;

	if (thread_group_empty(current))
		return;
	rcu_read_lock();
	for_each_thread(current, thread) {
		if (thread != current)
			ask_to_hold(thread);
	}
	rcu_read_unlock();
	/* Those that were in user mode have now left it. */
	kick_all_cpus_sync();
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
	wake_up_all(&loan_ended);

	nsgx_enclave_put(loan->enclave);
	kfree(loan);
	module_put(THIS_MODULE);
}

/* -EBUSY while another thread is stepping. */
static int begin_loan(struct nsgx_enclave *enclave, bool stepping)
{
	struct loan *loan = kzalloc(sizeof(*loan), GFP_KERNEL_ACCOUNT);
	struct pt_regs *regs = task_pt_regs(current);
	int err = -EBUSY;

	if (!loan)
		return -ENOMEM;
	init_task_work(&loan->work, end_loan);
	loan->task = current;
	loan->enclave = enclave;
	loan->mm = current->mm;
	loan->stepping = stepping;
	loan->set_trap_flag = stepping && !(regs->flags & X86_EFLAGS_TF);

	spin_lock(&loans_lock);
	/* An instruction has yet to run, so it is left to the debug trap to set the work off. */
	if (!rival_step_locked(enclave))
		err = task_work_add(current, &loan->work, stepping ? TWA_NONE : TWA_RESUME);
	if (!err) {
		loan->serial = ++last_serial;
		list_add(&loan->link, &loans);
	}
	spin_unlock(&loans_lock);
	if (err) {
		kfree(loan);
		return err;
	}

	__module_get(THIS_MODULE);
	kref_get(&enclave->ref);
	if (stepping) {
		regs->flags |= X86_EFLAGS_TF;
		hold_siblings();
	}
	return 0;
}

vm_fault_t nsgx_abort_page_map(struct nsgx_enclave *enclave, struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	int err;

	/* The mapping has pfn_mkwrite, so its default protection is read-only. */
	if (!(vmf->flags & FAULT_FLAG_WRITE)) {
		guard(mutex)(&enclave->scratch_lock);
		return vmf_insert_pfn(vma, vmf->address, page_to_pfn(ones));
	}
	if (current->flags & PF_KTHREAD || vma->vm_mm != current->mm)
		return VM_FAULT_SIGBUS;

	err = begin_loan(enclave, vmf->flags & FAULT_FLAG_USER);
	if (err == -EBUSY) {
		schedule_timeout_killable(1);
		return VM_FAULT_NOPAGE;
	}
	if (err)
		return vmf_error(err);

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
