// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Calls to the monitor, by the SVSM specification's calling convention. */

#include <linux/cc_platform.h>
#include <linux/percpu.h>
#include <linux/slab.h>
#include <asm/msr.h>
#include <asm/sev.h>

#include "base/monitor.h"

#define SVSM_CORE_QUERY_PROTOCOL 6

struct nsgx_machine_info nsgx_machine __ro_after_init;

static DEFINE_PER_CPU(struct svsm_ca *, calling_area);

/* Linux answers this MSR itself, in its #VC handler, and never moves the area. */
static struct svsm_ca *this_calling_area(void)
{
	if (unlikely(!__this_cpu_read(calling_area)))
		__this_cpu_write(calling_area, __va(__rdmsr(MSR_SVSM_CAA)));
	return __this_cpu_read(calling_area);
}

/* False if the host came back without having run the SVSM. */
static bool switch_to_vmpl0(u64 *rax, struct nsgx_args *args)
{
	struct svsm_ca *area = this_calling_area();
	u64 ghcb = __rdmsr(MSR_AMD64_SEV_ES_GHCB);
	u64 ax = *rax, cx = args->rcx, dx = args->rdx;
	bool served;

	WRITE_ONCE(area->call_pending, 1);
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, GHCB_MSR_VMPL_REQ_LEVEL(0));
	asm volatile("mov %3, %%r8; mov %4, %%r9; rep; vmmcall"
		     : "+a"(ax), "+c"(cx), "+d"(dx)
		     : "r"(args->r8), "r"(args->r9)
		     : "r8", "r9", "memory");
	served = !xchg(&area->call_pending, 0);
	native_wrmsrl(MSR_AMD64_SEV_ES_GHCB, ghcb);

	if (served) {
		*rax = ax;
		args->rcx = cx;
	}
	return served;
}

/*
 * An unserved call is repeated for as long as it takes. Some, like WITHDRAW,
 * have no way to fail, and the host can stall the guest in any case.
 */
static u32 svsm_call(u32 protocol, u32 call, struct nsgx_args *args)
{
	u64 rax = (u64)protocol << 32 | call;
	unsigned long flags;
	bool served;

	do {
		local_irq_save(flags);
		served = switch_to_vmpl0(&rax, args);
		local_irq_restore(flags);
	} while (!served);

	return rax;
}

u32 nsgx_call(u32 call, struct nsgx_args *args)
{
	u64 rcx = args->rcx;
	u32 status;

	do {
		args->rcx = rcx;
		status = svsm_call(NSGX_PROTOCOL, call, args);
	} while (status == NSGX_STATUS_BUSY);

	return status;
}

u32 nsgx_call_batch(u32 call, u64 enclave, struct nsgx_page_op *ops,
		    unsigned int count, unsigned int *done)
{
	u32 status = NSGX_STATUS_BUSY;

	for (*done = 0; *done < count && status == NSGX_STATUS_BUSY;) {
		struct nsgx_args args = { enclave, __pa(ops + *done), count - *done };

		status = svsm_call(NSGX_PROTOCOL, call, &args);
		*done += args.rcx;
	}
	return *done == count ? NSGX_STATUS_SUCCESS : status;
}

/* The code that the leaf would leave in RAX on Intel, or 0. */
u32 nsgx_sgx_error(u32 status)
{
	if (status < NSGX_STATUS_SGX_ERROR || status >= NSGX_STATUS_GENERAL_PROTECTION)
		return 0;
	return status - NSGX_STATUS_SGX_ERROR;
}

int nsgx_errno(u32 status)
{
	switch (status) {
	case NSGX_STATUS_SUCCESS:
		return 0;
	case NSGX_STATUS_NO_EPC:
	case NSGX_STATUS_NO_MEMORY:
		return -ENOMEM;
	case NSGX_STATUS_INVALID_ADDRESS:
		return -EFAULT;
	case NSGX_STATUS_UNAVAILABLE:
	case NSGX_REFUSAL_FROZEN:
	case NSGX_REFUSAL_UNLEARNED:
		return -EAGAIN;
	case NSGX_REFUSAL_NO_RECORD:
		pr_warn_ratelimited("no fleet record is in force, so no enclave can start: `nestedsgx fleet load` loads it, or says why it cannot\n");
		return -ENOKEY;
	default:
		return -EIO;
	}
}

/* Where memory is fragmented, the batch holds fewer than @pages. */
int nsgx_batch_alloc(struct nsgx_batch *batch, unsigned long pages)
{
	unsigned int capacity = min(pages, NSGX_MAX_BATCH);

	for (; capacity; capacity /= 2) {
		gfp_t gfp = GFP_KERNEL | (capacity > 1 ? __GFP_NORETRY | __GFP_NOWARN : 0);

		batch->ops = kcalloc(capacity, sizeof(*batch->ops) + sizeof(*batch->pages), gfp);
		if (batch->ops) {
			batch->pages = (struct page **)(batch->ops + capacity);
			batch->capacity = capacity;
			return 0;
		}
	}
	return -ENOMEM;
}

void nsgx_batch_free(struct nsgx_batch *batch)
{
	kfree(batch->ops);
}

int nsgx_read_machine_info(struct nsgx_machine_info *info)
{
	struct nsgx_machine_info *buffer __free(kfree) = kzalloc(sizeof(*buffer), GFP_KERNEL);
	int err;

	if (!buffer)
		return -ENOMEM;
	err = nsgx_errno(nsgx_call(NSGX_CALL_MACHINE_INFO, &(struct nsgx_args){ __pa(buffer) }));
	*info = *buffer;
	return err;
}

int __init nsgx_monitor_probe(void)
{
	struct nsgx_args query = { (u64)NSGX_PROTOCOL << 32 | NSGX_VERSION };

	if (!cc_platform_has(CC_ATTR_GUEST_SEV_SNP)) {
		pr_err("this is not an SEV-SNP guest: start it on NestedSGX's firmware, or use `nestedsgx run`\n");
		return -ENODEV;
	}
	if (!snp_vmpl) {
		pr_err("Linux runs at VMPL0, so there is no SVSM: launch the VM with NestedSGX's svsm.igvm\n");
		return -ENODEV;
	}
	if (svsm_call(0, SVSM_CORE_QUERY_PROTOCOL, &query) || !query.rcx) {
		pr_err("the SVSM lacks version %d of NestedSGX's protocol: launch the VM with NestedSGX's svsm.igvm\n",
		       NSGX_VERSION);
		return -ENODEV;
	}
	return nsgx_read_machine_info(&nsgx_machine);
}
