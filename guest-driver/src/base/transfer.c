// SPDX-License-Identifier: GPL-2.0 OR MIT
/* What the ioctls of agents and pagers pass in and out: sealed pages, refusals and files. */

#include <linux/file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "base/transfer.h"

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
