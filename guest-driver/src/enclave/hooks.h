/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* How the lower layers reach an enclave's pager or its migration, without knowing either. */
#ifndef NSGX_HOOKS_H
#define NSGX_HOOKS_H

#include <linux/types.h>

struct nsgx_enclave;

/* For an enclave that was adopted, and whose pages may still be on the source. */
struct nsgx_arrival_hooks {
	/*
	 * Waits until it is known whether there is a page at @index and, with @content,
	 * until that page is here. A signal ends the wait with -EAGAIN.
	 */
	int (*await_page)(struct nsgx_enclave *enclave, pgoff_t index, bool content);
	bool (*is_complete)(struct nsgx_enclave *enclave);
	void (*free)(struct nsgx_enclave *enclave);

	/* These two need the enclave's lock. */
	bool (*has_learned_nothing)(struct nsgx_enclave *enclave);
	void (*missing_page_erased)(struct nsgx_enclave *enclave);
};

/* For an enclave whose evicted pages go to a pager's store. */
struct nsgx_pager_hooks {
	/* Waits while only the store has the page. A signal ends the wait with -EAGAIN. */
	int (*await_page)(struct nsgx_enclave *enclave, pgoff_t index);
	/* Waits while too many pages have yet to be stored, or without @may_sleep gives -EAGAIN. */
	int (*await_backlog)(struct nsgx_enclave *enclave, bool may_sleep);
	bool (*is_lost)(const struct nsgx_enclave *enclave);
	/* The enclave is being destroyed. */
	void (*detach)(struct nsgx_enclave *enclave);

	/* The rest need the enclave's lock. */
	bool (*has_copy)(struct nsgx_enclave *enclave, pgoff_t index);
	void (*forget_copy)(struct nsgx_enclave *enclave, pgoff_t index);
	void (*note_load)(struct nsgx_enclave *enclave, pgoff_t index);
	void (*note_eviction)(struct nsgx_enclave *enclave, pgoff_t index, u64 form);
	void (*batch_evicted)(struct nsgx_enclave *enclave);
};

#endif /* NSGX_HOOKS_H */
