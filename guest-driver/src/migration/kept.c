// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The sessions that the driver keeps open under a name. Once a session is committed, its end loses
 * the enclaves, so it must not depend on a process that a signal or the OOM killer can end.
 */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration/migration.h"

struct kept {
	struct list_head link;
	u64 name;
	struct file *session;
};

/* A session is in it once at most, and the monitor bounds their number. */
static LIST_HEAD(all_kept);
static DEFINE_MUTEX(kept_lock);

static struct kept *find_kept(u64 name, struct file *session)
{
	struct kept *kept;

	list_for_each_entry(kept, &all_kept, link) {
		if (kept->name == name || kept->session == session)
			return kept;
	}
	return NULL;
}

/* @file is the session for KEEP, and a device otherwise. */
long nsgx_ioctl_kept(struct file *file, unsigned int command, u64 __user *argument)
{
	struct kept *kept;
	u64 name;

	if (get_user(name, argument))
		return -EFAULT;

	guard(mutex)(&kept_lock);
	kept = find_kept(name, file);
	if (command == NESTEDSGX_IOC_KEEP) {
		if (kept)
			return -EEXIST;
		kept = kmalloc(sizeof(*kept), GFP_KERNEL);
		if (!kept)
			return -ENOMEM;
		kept->name = name;
		kept->session = get_file(file);
		list_add(&kept->link, &all_kept);
		return 0;
	}

	if (!kept)
		return -ENOENT;
	if (command == NESTEDSGX_IOC_OPEN_KEPT)
		return nsgx_install_file(get_file(kept->session));
	list_del(&kept->link);
	fput(kept->session);
	kfree(kept);
	return 0;
}
