// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Reads or writes one word of reserved memory, as private, when it loads. It
 * exists to show the RMP at work: where the guest has no right to the page,
 * the simulator ends the VM, and hardware would hang the vCPU.
 */
#include <linux/io.h>
#include <linux/module.h>

static ulong address;
module_param(address, ulong, 0);
static bool write;
module_param(write, bool, 0);

static int __init peek_init(void)
{
	u64 __iomem *word = ioremap_encrypted(address, sizeof(*word));

	if (!word)
		return -ENOMEM;
	if (write)
		writeq(0, word);
	else
		pr_info("peek: %#lx holds %#llx\n", address, readq(word));
	iounmap(word);
	return 0;
}
module_init(peek_init);

static void __exit peek_exit(void)
{
}
module_exit(peek_exit);

MODULE_DESCRIPTION("Touches physical memory, to show what the RMP stops");
MODULE_LICENSE("Dual MIT/GPL");
