/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* An SVSM call from a kernel module, with nothing checked. */
#ifndef TRY_CALL_H
#define TRY_CALL_H

#include <linux/io.h>
#include <asm/msr.h>
#include <asm/sev.h>

#include "raw_calls.h"

/* False if the host came back without having run the firmware. */
static inline bool try_call(struct raw_call *call)
{
	struct raw_call out = *call;
	struct svsm_ca *area;
	u64 ghcb;

	guard(irqsave)();
	area = __va(__rdmsr(MSR_SVSM_CAA));
	ghcb = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	WRITE_ONCE(area->call_pending, 1);
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, GHCB_MSR_VMPL_REQ_LEVEL(0));
	asm volatile("mov %3, %%r8; mov %4, %%r9; rep; vmmcall; mov %%r8, %3; mov %%r9, %4"
		     : "+a"(out.rax), "+c"(out.rcx), "+d"(out.rdx), "+r"(out.r8), "+r"(out.r9)
		     : : "r8", "r9", "memory");
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, ghcb);
	if (xchg(&area->call_pending, 0))
		return false;
	*call = out;
	return true;
}

#endif
