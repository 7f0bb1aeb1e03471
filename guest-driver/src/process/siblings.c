// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Keeping a process's other threads out of user mode while one of them takes a step.
 *
 * Each is given work in which it waits for the step to end. A thread that is inside
 * clone() or fork() is not yet safe: it is about to start a thread that has no such
 * work, or to copy the page tables into a process that has none.
 */

#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <asm/unistd.h>
#include <asm/unistd_32_ia32.h>

#include "base/thread_work.h"
#include "process/mapping.h"

static DEFINE_SPINLOCK(steps_lock);
/* Each struct nsgx_step that is under way. */
static LIST_HEAD(steps);
static u64 last_serial;
static DECLARE_WAIT_QUEUE_HEAD(step_ended);
/* The work of each thread that is waiting, or will before it gets to user mode. By its task. */
static DEFINE_XARRAY(held);

/* The serial of a step that another thread is taking in our process or in @enclave, or 0. */
static u64 other_step_locked(const struct nsgx_enclave *enclave)
{
	struct nsgx_step *step;

	list_for_each_entry(step, &steps, link) {
		if (step->task != current && (step->mm == current->mm || step->enclave == enclave))
			return step->serial;
	}
	return 0;
}

u64 nsgx_other_step(const struct nsgx_enclave *enclave)
{
	u64 serial;

	spin_lock(&steps_lock);
	serial = other_step_locked(enclave);
	spin_unlock(&steps_lock);
	return serial;
}

/* -EBUSY while another thread is stepping in our process or in @enclave. */
int nsgx_step_begin(struct nsgx_step *step, const struct nsgx_enclave *enclave)
{
	int err = -EBUSY;

	*step = (struct nsgx_step){
		.task = current,
		.mm = current->mm,
		.enclave = enclave,
		.deadline = jiffies + NSGX_LONGEST_STEP,
	};
	spin_lock(&steps_lock);
	if (!other_step_locked(enclave)) {
		step->serial = ++last_serial;
		list_add(&step->link, &steps);
		err = 0;
	}
	spin_unlock(&steps_lock);
	return err;
}

void nsgx_step_end(struct nsgx_step *step)
{
	spin_lock(&steps_lock);
	list_del(&step->link);
	spin_unlock(&steps_lock);
	wake_up_all(&step_ended);
}

/* The step to wait for, or 0. The thread stays in @held until it has seen that there is none. */
static u64 step_to_await(bool give_up)
{
	u64 serial;

	spin_lock(&steps_lock);
	serial = give_up ? 0 : other_step_locked(NULL);
	if (!serial)
		xa_erase(&held, (unsigned long)current);
	spin_unlock(&steps_lock);
	return serial;
}

static void await_steps(struct callback_head *work)
{
	long left = NSGX_LONGEST_STEP;
	u64 serial;

	while ((serial = step_to_await(left <= 0)))
		left = wait_event_killable_timeout(step_ended, nsgx_other_step(NULL) != serial,
						   NSGX_LONGEST_STEP);
	kfree(work);
	module_put(THIS_MODULE);
}

/* 1 if the thread has yet to be interrupted, 0 if it is held or exiting, or -ENOMEM. */
static int hold(struct task_struct *thread)
{
	struct callback_head *work;

	if (xa_load(&held, (unsigned long)thread))
		return 0;
	work = kmalloc(sizeof(*work), GFP_ATOMIC | __GFP_NOWARN);
	if (!work || xa_insert(&held, (unsigned long)thread, work, GFP_ATOMIC | __GFP_NOWARN)) {
		kfree(work);
		return -ENOMEM;
	}
	__module_get(THIS_MODULE);
	if (nsgx_thread_work_add(thread, work, await_steps)) {
		kfree(xa_erase(&held, (unsigned long)thread));
		module_put(THIS_MODULE);
		return 0;
	}
	nsgx_thread_work_notify(thread);
	return 1;
}

static bool is_clone_call(unsigned int number, bool is_ia32)
{
	if (is_ia32)
		return number == __NR_ia32_clone || number == __NR_ia32_clone3 ||
		       number == __NR_ia32_fork || number == __NR_ia32_vfork;
	number &= ~__X32_SYSCALL_BIT;
	return number == __NR_clone || number == __NR_clone3 || number == __NR_fork ||
	       number == __NR_vfork;
}

/* It means something only for a thread that is held, and so cannot begin a system call. */
static bool is_cloning(struct task_struct *thread)
{
	bool cloning = false;

	/* A thread keeps its stack for longer than its mm. */
	task_lock(thread);
	if (thread->mm) {
		const struct pt_regs *regs = task_pt_regs(thread);

		/* RAX holds -ENOSYS from the start of a system call to its end. */
		cloning = READ_ONCE(regs->ax) == -ENOSYS &&
			  is_clone_call(READ_ONCE(regs->orig_ax),
					task_thread_info(thread)->status & TS_COMPAT);
	}
	task_unlock(thread);
	return cloning;
}

/* The kernel's own workers never reach user mode. */
static bool is_sibling(const struct task_struct *thread)
{
	return thread != current && !(READ_ONCE(thread->flags) & PF_USER_WORKER);
}

/*
 * Holds the other threads for the step that this one has begun. If it gives false, call it
 * again after a while, and let go of mmap_lock meanwhile: fork() needs that.
 */
bool nsgx_hold_siblings(void)
{
	struct task_struct *thread;
	bool all_held, any_new;

	if (thread_group_empty(current))
		return true;
	do {
		all_held = true;
		any_new = false;
		rcu_read_lock();
		for_each_thread(current, thread) {
			if (is_sibling(thread) && is_cloning(thread))
				all_held = false;
		}
		/* A clone() that has ended has put its thread on the list. */
		smp_rmb();
		for_each_thread(current, thread) {
			int result = is_sibling(thread) ? hold(thread) : 0;

			any_new |= result > 0;
			all_held &= result >= 0;
		}
		rcu_read_unlock();
		/* Those that were in user mode have then left it. */
		if (any_new)
			kick_all_cpus_sync();
	} while (any_new && !fatal_signal_pending(current));
	return all_held && !any_new;
}
