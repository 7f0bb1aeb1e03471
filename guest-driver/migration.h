/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The driver's part in moving enclaves. Everything that it handles is sealed or public. */
#ifndef NSGX_MIGRATION_H
#define NSGX_MIGRATION_H

#include <linux/poll.h>

#include "enclave.h"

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

/* The caller's arrays of a struct nestedsgx_pages, copied in and pinned. */
struct nsgx_transfer {
	struct nestedsgx_pages request;
	struct nestedsgx_sealed_page *entries;
	struct page **pages;
	int pinned;
};

/* migration.c */
long nsgx_ioctl_migration(struct file *file, unsigned int command, void __user *argument);
long nsgx_install_file(struct file *file);
int nsgx_refusal(u32 status, u32 *reported);
int nsgx_transfer_read(struct nsgx_transfer *transfer, void __user *argument, u32 known_flags);
int nsgx_transfer_pin(struct nsgx_transfer *transfer, bool outgoing);
int nsgx_transfer_begin(struct nsgx_transfer *transfer, void __user *argument, bool outgoing);
void nsgx_transfer_end(struct nsgx_transfer *transfer, bool outgoing);

/* session.c */
long nsgx_ioctl_open_session(struct file *device, u32 role, void __user *argument);

/* export.c */
long nsgx_ioctl_export(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_changes(struct nsgx_enclave *enclave, void __user *argument);
int nsgx_describe(struct nsgx_enclave *enclave, struct nestedsgx_group *request);

/* import.c */
long nsgx_ioctl_import(struct nsgx_enclave *enclave, void __user *argument);
int nsgx_learn(struct nsgx_enclave *enclave, struct nestedsgx_group *request);
long nsgx_ioctl_prefetch(struct nsgx_enclave *enclave, void __user *argument);

/* arrival.c */
struct nsgx_arrival *nsgx_arrival_alloc(void);
void nsgx_arrival_free(struct nsgx_arrival *arrival);
bool nsgx_is_learned(struct nsgx_arrival *arrival, unsigned long group);
bool nsgx_has_learned_nothing(struct nsgx_enclave *enclave);
bool nsgx_has_arrived(struct nsgx_enclave *enclave);
int nsgx_await_page(struct nsgx_enclave *enclave, pgoff_t index, bool content);
void nsgx_meet_demands(struct nsgx_enclave *enclave);
long nsgx_ioctl_demands(struct nsgx_enclave *enclave, void __user *argument);
__poll_t nsgx_poll(struct file *file, poll_table *table);

#endif /* NSGX_MIGRATION_H */
