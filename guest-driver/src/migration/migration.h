/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The driver's part in moving enclaves. Everything that it handles is sealed or public. */
#ifndef NSGX_MIGRATION_H
#define NSGX_MIGRATION_H

#include <linux/poll.h>

#include "base/transfer.h"
#include "enclave/enclave.h"

/* What an adopted enclave has of itself so far. It is under the enclave's lock. */
struct nsgx_arrival {
	/* As the monitor has it: the groups below this are learned, and those in @learned. */
	unsigned long learned_below;
	struct xarray learned;
	unsigned long unlearned_groups;
	unsigned long missing_pages;
	/* One for each waiting thread. */
	struct list_head demands;
	wait_queue_head_t changed;
};

/* migration.c */
long nsgx_ioctl_migration(struct file *file, unsigned int command, void __user *argument);

/* session.c */
long nsgx_ioctl_open_session(struct file *device, u32 role, void __user *argument);

/* kept.c */
long nsgx_ioctl_kept(struct file *file, unsigned int command, u64 __user *argument);

/* export.c */
long nsgx_ioctl_export(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_changes(struct nsgx_enclave *enclave, void __user *argument);
int nsgx_describe(struct nsgx_enclave *enclave, struct nestedsgx_group *request);

/* import.c */
long nsgx_ioctl_import(struct nsgx_enclave *enclave, void __user *argument);
int nsgx_learn(struct nsgx_enclave *enclave, struct nestedsgx_group *request);
long nsgx_ioctl_prefetch(struct nsgx_enclave *enclave, void __user *argument);

/* arrival.c */
int nsgx_arrival_attach(struct nsgx_enclave *enclave);
bool nsgx_is_learned(struct nsgx_arrival *arrival, unsigned long group);
void nsgx_meet_demands(struct nsgx_enclave *enclave);
long nsgx_ioctl_demands(struct nsgx_enclave *enclave, void __user *argument);
__poll_t nsgx_poll(struct file *file, poll_table *table);

#endif /* NSGX_MIGRATION_H */
