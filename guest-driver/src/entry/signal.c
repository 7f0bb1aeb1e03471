// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Delivering an exception as Linux would if the processor had raised it. */

#include <linux/sched/signal.h>
#include <asm/debugreg.h>
#include <asm/trap_pf.h>
#include <asm/trapnr.h>
#include <asm/vdso.h>

#include "entry/entry.h"

/* An entry of the vDSO's exception table. Both are offsets from that table. */
struct vdso_fixup {
	s32 instruction;
	s32 handler;
};

/* __vdso_sgx_enter_enclave() reports exceptions to its caller, and raises no signal. */
static bool divert_to_vdso(struct pt_regs *regs, const struct nsgx_exception *exception)
{
	const mm_context_t *context = &current->mm->context;
	const struct vdso_image *image = context->vdso_image;
	const struct vdso_fixup *fixup, *end;
	unsigned long table;

	if (!context->vdso || exception->vector == X86_TRAP_DB || exception->vector == X86_TRAP_BP)
		return false;

	table = (unsigned long)context->vdso + image->extable_base;
	end = image->extable + image->extable_len;
	for (fixup = image->extable; fixup < end; fixup++) {
		if (table + fixup->instruction != regs->ip)
			continue;
		regs->ip = table + fixup->handler;
		regs->di = exception->vector;
		regs->si = exception->error_code;
		regs->dx = exception->address;
		return true;
	}
	return false;
}

/*
 * Modules cannot force a signal with a siginfo. Where it matters that it is
 * forced, the process is about to die of it, and does so without the details.
 */
static void raise_fault(int signal, int code, unsigned long address, int pkey)
{
	/* Only this thread could replace it. */
	struct sighand_struct *sighand = rcu_dereference_protected(current->sighand, true);
	struct kernel_siginfo info;
	__sighandler_t handler;
	bool receivable;

	spin_lock_irq(&sighand->siglock);
	handler = sighand->action[signal - 1].sa.sa_handler;
	receivable = !sigismember(&current->blocked, signal) && handler != SIG_IGN &&
		     !(handler == SIG_DFL && current->signal->flags & SIGNAL_UNKILLABLE);
	spin_unlock_irq(&sighand->siglock);
	if (!receivable) {
		force_sig(signal);
		return;
	}

	clear_siginfo(&info);
	info.si_signo = signal;
	info.si_code = code;
	info.si_addr = (void __user *)address;
	if (signal == SIGSEGV && code == SEGV_PKUERR)
		info.si_pkey = pkey;
	send_sig_info(signal, &info, current);
}

void nsgx_deliver(struct pt_regs *regs, const struct nsgx_exception *exception)
{
	if (divert_to_vdso(regs, exception))
		return;

	current->thread.trap_nr = exception->vector;
	current->thread.error_code = exception->error_code;

	switch (exception->vector) {
	case X86_TRAP_PF:
		current->thread.cr2 = exception->address;
		raise_fault(exception->signal, exception->code, exception->address,
			    exception->pkey);
		break;
	case X86_TRAP_UD:
		raise_fault(SIGILL, ILL_ILLOPN, regs->ip, 0);
		break;
	case X86_TRAP_DE:
		raise_fault(SIGFPE, FPE_INTDIV, regs->ip, 0);
		break;
	case X86_TRAP_MF:
	case X86_TRAP_XF:
		/* Whatever the cause, an AEX leaves state that shows an invalid operation. */
		raise_fault(SIGFPE, FPE_FLTINV, regs->ip, 0);
		break;
	case X86_TRAP_AC:
		raise_fault(SIGBUS, BUS_ADRALN, 0, 0);
		break;
	case X86_TRAP_DB:
		current->thread.virtual_dr6 = DR_STEP;
		raise_fault(SIGTRAP, TRAP_TRACE, regs->ip, 0);
		break;
	case X86_TRAP_BP:
		force_sig(SIGTRAP);
		break;
	case X86_TRAP_NP:
	case X86_TRAP_SS:
		force_sig(SIGBUS);
		break;
	default:
		force_sig(SIGSEGV);
	}
}
