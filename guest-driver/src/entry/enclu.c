// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * ENCLU in user mode, which raises #UD on AMD.
 *
 * A die notifier sees the trap, but cannot sleep. It queues task work, which
 * Linux runs on the way back to user mode and before it delivers any signal.
 * The work finds the registers as the trap left them.
 */

#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <asm/trapnr.h>

#include "base/thread_work.h"
#include "entry/entry.h"

/* The flags that an enclave can change. */
#define USER_FLAGS (X86_EFLAGS_CF | X86_EFLAGS_PF | X86_EFLAGS_AF | X86_EFLAGS_ZF | \
		    X86_EFLAGS_SF | X86_EFLAGS_TF | X86_EFLAGS_DF | X86_EFLAGS_OF | \
		    X86_EFLAGS_RF | X86_EFLAGS_AC | X86_EFLAGS_ID)

static const u8 enclu[] = { 0x0f, 0x01, 0xd7 };

static void read_registers(struct nestedsgx_registers *to, const struct pt_regs *from)
{
	*to = (struct nestedsgx_registers){
		.rax = from->ax, .rcx = from->cx, .rdx = from->dx, .rbx = from->bx,
		.rsp = from->sp, .rbp = from->bp, .rsi = from->si, .rdi = from->di,
		.r8 = from->r8, .r9 = from->r9, .r10 = from->r10, .r11 = from->r11,
		.r12 = from->r12, .r13 = from->r13, .r14 = from->r14, .r15 = from->r15,
		/* The #UD set RF. The instruction itself would not have seen it. */
		.rflags = from->flags & ~X86_EFLAGS_RF, .rip = from->ip,
	};
}

static void write_registers(struct pt_regs *to, const struct nestedsgx_registers *from)
{
	to->ax = from->rax;
	to->cx = from->rcx;
	to->dx = from->rdx;
	to->bx = from->rbx;
	to->sp = from->rsp;
	to->bp = from->rbp;
	to->si = from->rsi;
	to->di = from->rdi;
	to->r8 = from->r8;
	to->r9 = from->r9;
	to->r10 = from->r10;
	to->r11 = from->r11;
	to->r12 = from->r12;
	to->r13 = from->r13;
	to->r14 = from->r14;
	to->r15 = from->r15;
	to->flags = (to->flags & ~USER_FLAGS) | (from->rflags & USER_FLAGS);
	to->ip = from->rip;
}

static void emulate(struct pt_regs *regs)
{
	struct nestedsgx_registers registers;
	struct nsgx_exception exception;
	enum nsgx_outcome outcome;

	read_registers(&registers, regs);
	outcome = nsgx_enter(&registers, true, &exception);
	write_registers(regs, &registers);

	if (outcome == NSGX_EXCEPTION)
		nsgx_deliver(regs, &exception);
	else if (outcome == NSGX_EXITED && regs->flags & X86_EFLAGS_TF)
		nsgx_deliver(regs, &(struct nsgx_exception){ .vector = X86_TRAP_DB });
}

static void finish(struct callback_head *work)
{
	kfree(work);
	module_put(THIS_MODULE);
}

static void run_enclu(struct callback_head *work)
{
	emulate(task_pt_regs(current));
	finish(work);
}

/* For code that the notifier could not read: it is execute-only, or was just paged out. */
static void run_if_enclu(struct callback_head *work)
{
	struct pt_regs *regs = task_pt_regs(current);
	u8 code[sizeof(enclu)];

	if (access_process_vm(current, regs->ip, code, sizeof(code), FOLL_FORCE) == sizeof(code) &&
	    !memcmp(code, enclu, sizeof(code)))
		emulate(regs);
	else
		nsgx_deliver(regs, &(struct nsgx_exception){ .vector = X86_TRAP_UD });
	finish(work);
}

static int on_trap(struct notifier_block *block, unsigned long event, void *data)
{
	struct die_args *trap = data;
	struct callback_head *work;
	u8 code[sizeof(enclu)];
	bool readable;

	if (event != DIE_TRAP || trap->trapnr != X86_TRAP_UD || !user_mode(trap->regs) ||
	    !user_64bit_mode(trap->regs))
		return NOTIFY_DONE;
	readable = !copy_from_user_nofault(code, (void __user *)trap->regs->ip, sizeof(code));
	if ((readable && memcmp(code, enclu, sizeof(code))) || !try_module_get(THIS_MODULE))
		return NOTIFY_DONE;

	/* Without the work, the thread runs the instruction again and comes back here. */
	work = kmalloc(sizeof(*work), GFP_ATOMIC | __GFP_NOWARN);
	if (work && !nsgx_thread_work_add(current, work, readable ? run_enclu : run_if_enclu))
		nsgx_thread_work_notify(current);
	else
		finish(work);
	return NOTIFY_STOP;
}

static struct notifier_block trap_notifier = { .notifier_call = on_trap };

void __init nsgx_enclu_init(void)
{
	register_die_notifier(&trap_notifier);
}

void nsgx_enclu_exit(void)
{
	unregister_die_notifier(&trap_notifier);
}
