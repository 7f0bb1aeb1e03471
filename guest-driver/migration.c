// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The way in to migration's ioctls, and the handling of their arguments. */

#include <linux/capability.h>
#include <linux/file.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "mapping.h"
#include "pager.h"

/* Takes over the caller's reference to @file, or passes its error on. */
long nsgx_install_file(struct file *file)
{
	int fd;

	if (IS_ERR(file))
		return PTR_ERR(file);
	fd = get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		fput(file);
	else
		fd_install(fd, file);
	return fd;
}

int nsgx_refusal(u32 status, u32 *reported)
{
	*reported = status;
	return status ? -EREMOTEIO : 0;
}

/* Whether it succeeds or not, nsgx_transfer_end() must follow. */
int nsgx_transfer_read(struct nsgx_transfer *transfer, void __user *argument, u32 known_flags)
{
	struct nestedsgx_pages *request = &transfer->request;

	*transfer = (struct nsgx_transfer){};
	if (copy_from_user(request, argument, sizeof(*request)))
		return -EFAULT;
	if (request->count > NESTEDSGX_MAX_PAGES || !PAGE_ALIGNED(request->data) ||
	    request->flags & ~known_flags || request->reserved)
		return -EINVAL;
	if (!request->count)
		return 0;

	transfer->entries = kvcalloc(request->count, sizeof(*transfer->entries), GFP_KERNEL);
	transfer->pages = kvcalloc(request->count, sizeof(*transfer->pages), GFP_KERNEL);
	if (!transfer->entries || !transfer->pages)
		return -ENOMEM;
	if (!(request->flags & NESTEDSGX_PAGES_FROM_CURSOR) &&
	    copy_from_user(transfer->entries, u64_to_user_ptr(request->entries),
			   request->count * sizeof(*transfer->entries)))
		return -EFAULT;
	return 0;
}

int nsgx_transfer_pin(struct nsgx_transfer *transfer, bool outgoing)
{
	struct nestedsgx_pages *request = &transfer->request;

	if (!request->count)
		return 0;
	transfer->pinned = pin_user_pages_fast(request->data, request->count,
					       outgoing ? FOLL_WRITE : 0, transfer->pages);
	return transfer->pinned == request->count ? 0 : -EFAULT;
}

/* Both of the above. */
int nsgx_transfer_begin(struct nsgx_transfer *transfer, void __user *argument, bool outgoing)
{
	u32 known_flags = outgoing ? NESTEDSGX_PAGES_FROM_CURSOR | NESTEDSGX_PAGES_MAY_BE_CLEAR : 0;

	return nsgx_transfer_read(transfer, argument, known_flags) ?:
	       nsgx_transfer_pin(transfer, outgoing);
}

void nsgx_transfer_end(struct nsgx_transfer *transfer, bool outgoing)
{
	if (transfer->pinned > 0)
		unpin_user_pages_dirty_lock(transfer->pages, transfer->pinned, outgoing);
	kvfree(transfer->pages);
	kvfree(transfer->entries);
}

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

	mmap_read_lock(mm);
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
	case NESTEDSGX_IOC_OPEN_PAGER:
		return nsgx_ioctl_open_pager(argument);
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
	case NESTEDSGX_IOC_SAMPLE_USE:
		return nsgx_ioctl_sample_use(enclave, argument);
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
