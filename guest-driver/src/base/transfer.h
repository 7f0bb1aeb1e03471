/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The arguments and results that the ioctls of agents and pagers share. */
#ifndef NSGX_TRANSFER_H
#define NSGX_TRANSFER_H

#include "base/monitor.h"

/* The caller's arrays of a struct nestedsgx_pages, copied in and pinned. */
struct nsgx_transfer {
	struct nestedsgx_pages request;
	struct nestedsgx_sealed_page *entries;
	struct page **pages;
	int pinned;
};

long nsgx_install_file(struct file *file);
int nsgx_refusal(u32 status, u32 *reported);
int nsgx_transfer_read(struct nsgx_transfer *transfer, void __user *argument, u32 known_flags);
int nsgx_transfer_pin(struct nsgx_transfer *transfer, bool outgoing);
int nsgx_transfer_begin(struct nsgx_transfer *transfer, void __user *argument, bool outgoing);
void nsgx_transfer_end(struct nsgx_transfer *transfer, bool outgoing);

#endif /* NSGX_TRANSFER_H */
