/* SPDX-License-Identifier: GPL-2.0 OR MIT */
#ifndef NSGX_MONITOR_H
#define NSGX_MONITOR_H

#include <linux/types.h>

#include "base/compat.h"
#include "../protocol.h"

/* A call's arguments. The monitor's answer replaces @rcx. */
struct nsgx_args {
	u64 rcx, rdx, r8, r9;
};

/* Work on up to @capacity pages, and the guest's pages that it holds. */
struct nsgx_batch {
	struct nsgx_page_op *ops;
	struct page **pages;
	unsigned int capacity;
};

/* The machine as it was when the driver loaded. */
extern struct nsgx_machine_info nsgx_machine;

int nsgx_monitor_probe(void);
int nsgx_read_machine_info(struct nsgx_machine_info *info);

/*
 * These return an NSGX_STATUS_* and never sleep. Buffers come from kmalloc()
 * or the page allocator: the stack is not physically contiguous.
 */
u32 nsgx_call(u32 call, struct nsgx_args *args);
u32 nsgx_call_batch(u32 call, u64 enclave, struct nsgx_page_op *ops,
		    unsigned int count, unsigned int *done);

int nsgx_errno(u32 status);
u32 nsgx_sgx_error(u32 status);

int nsgx_batch_alloc(struct nsgx_batch *batch, unsigned long pages);
void nsgx_batch_free(struct nsgx_batch *batch);

#endif /* NSGX_MONITOR_H */
