// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The way in to migration's ioctls. */

#include <linux/capability.h>
#include <linux/file.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration/migration.h"
#include "process/mapping.h"

/* Opening /proc/PID/map_files would open the device again, and so make a new enclave. */
static long open_mapped(void __user *argument)
{
	struct file *file = ERR_PTR(-ENOENT);
	struct nestedsgx_mapped request;
	struct vm_area_struct *vma;
	struct task_struct *task;
	struct mm_struct *mm;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.pid > PID_MAX_LIMIT)
		return -ESRCH;
	rcu_read_lock();
	task = get_pid_task(find_vpid(request.pid), PIDTYPE_PID);
	rcu_read_unlock();
	if (!task)
		return -ESRCH;
	mm = get_task_mm(task);
	put_task_struct(task);
	if (!mm)
		return -ESRCH;

	/* The process can keep its own lock for any time. */
	if (mmap_read_lock_killable(mm)) {
		mmput(mm);
		return -EINTR;
	}
	vma = vma_lookup(mm, request.address);
	if (nsgx_enclave_of(vma))
		file = get_file(vma->vm_file);
	mmap_read_unlock(mm);
	mmput(mm);
	return nsgx_install_file(file);
}

static long on_group(struct nsgx_enclave *enclave, void __user *argument,
		     int (*action)(struct nsgx_enclave *, struct nestedsgx_group *))
{
	struct nestedsgx_group *request = memdup_user(argument, sizeof(*request));
	int err;

	if (IS_ERR(request))
		return PTR_ERR(request);
	err = request->reserved ? -EINVAL : action(enclave, request);
	if (copy_to_user(argument, request, sizeof(*request)))
		err = -EFAULT;
	kfree(request);
	return err;
}

long nsgx_ioctl_migration(struct file *file, unsigned int command, void __user *argument)
{
	struct nsgx_enclave *enclave = file->private_data;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	switch (command) {
	case NESTEDSGX_IOC_OPEN_SOURCE:
		return nsgx_ioctl_open_session(file, NESTEDSGX_ROLE_SOURCE, argument);
	case NESTEDSGX_IOC_OPEN_DESTINATION:
		return nsgx_ioctl_open_session(file, NESTEDSGX_ROLE_DESTINATION, argument);
	case NESTEDSGX_IOC_OPEN_SESSION:
		return nsgx_ioctl_open_session(file, 0, argument);
	case NESTEDSGX_IOC_OPEN_MAPPED:
		return open_mapped(argument);
	case NESTEDSGX_IOC_OPEN_KEPT:
	case NESTEDSGX_IOC_RELEASE_KEPT:
		return nsgx_ioctl_kept(file, command, argument);
	}

	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	switch (command) {
	case NESTEDSGX_IOC_EXPORT:
		return nsgx_ioctl_export(enclave, argument);
	case NESTEDSGX_IOC_DESCRIBE:
		return on_group(enclave, argument, nsgx_describe);
	case NESTEDSGX_IOC_CHANGES:
		return nsgx_ioctl_changes(enclave, argument);
	}

	if (!enclave->arrival)
		return -EINVAL;
	switch (command) {
	case NESTEDSGX_IOC_IMPORT:
		return nsgx_ioctl_import(enclave, argument);
	case NESTEDSGX_IOC_LEARN:
		return on_group(enclave, argument, nsgx_learn);
	case NESTEDSGX_IOC_DEMANDS:
		return nsgx_ioctl_demands(enclave, argument);
	case NESTEDSGX_IOC_PREFETCH:
		return nsgx_ioctl_prefetch(enclave, argument);
	default:
		return -ENOTTY;
	}
}
