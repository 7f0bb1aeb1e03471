// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Lets root make any SVSM call, from any vCPU, with nothing checked. It is for
 * the tests of the firmware's guards, and can wreck the guest that loads it.
 */
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/uaccess.h>
#include <asm/msr.h>
#include <asm/sev.h>
#include <asm/smp.h>

#include "try_call.h"

static long count(u64 *arena, unsigned long offset)
{
	u64 *word;

	if (offset > RAW_ARENA_BYTES - 2 * sizeof(*word))
		return -EINVAL;
	word = arena + offset / sizeof(*word);
	guard(irqsave)();
	while (!READ_ONCE(word[1]))
		WRITE_ONCE(*word, *word + 1);
	return 0;
}

static long raw_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	unsigned int last = cpumask_last(cpu_present_mask);
	void __user *user = (void __user *)argument;
	struct raw_call call;

	if (command == RAW_FACTS) {
		struct raw_facts facts = {
			.arena = __pa(file->private_data),
			.space = __pa(current->mm->pgd),
			.c_bit = sme_me_mask,
			.vmpl = snp_vmpl,
			.sev_features = __rdmsr(MSR_AMD64_SEV) >> 2,
			.last_cpu = last,
			.last_apic_id = cpu_physical_id(last),
		};

		return copy_to_user(user, &facts, sizeof(facts)) ? -EFAULT : 0;
	}
	if (command == RAW_COUNT)
		return count(file->private_data, argument);
	if (command != RAW_CALL)
		return -ENOTTY;
	if (copy_from_user(&call, user, sizeof(call)))
		return -EFAULT;
	while (!try_call(&call))
		cond_resched();
	return copy_to_user(user, &call, sizeof(call)) ? -EFAULT : 0;
}

/* An arena is never freed, because its pages may end up unvalidated, or as VMSAs. */
static int raw_open(struct inode *inode, struct file *file)
{
	if (!capable(CAP_SYS_RAWIO))
		return -EPERM;
	file->private_data = alloc_pages_exact(RAW_ARENA_BYTES, GFP_KERNEL | __GFP_ZERO);
	return file->private_data ? 0 : -ENOMEM;
}

static int raw_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (vma->vm_pgoff || vma->vm_end - vma->vm_start != RAW_ARENA_BYTES)
		return -EINVAL;
	return remap_pfn_range(vma, vma->vm_start, PHYS_PFN(__pa(file->private_data)),
			       RAW_ARENA_BYTES, vma->vm_page_prot);
}

static const struct file_operations raw_operations = {
	.owner = THIS_MODULE,
	.open = raw_open,
	.mmap = raw_mmap,
	.unlocked_ioctl = raw_ioctl,
};

static struct miscdevice raw_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &raw_operations,
};
module_misc_device(raw_device);

MODULE_DESCRIPTION("Raw SVSM calls, for tests");
MODULE_LICENSE("Dual MIT/GPL");
