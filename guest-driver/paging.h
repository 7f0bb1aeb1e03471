/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Sharing the EPC among enclaves that do not all fit in it. */
#ifndef NSGX_PAGING_H
#define NSGX_PAGING_H

#include "enclave.h"

/* The enclaves under one limit: a process's, a cgroup's or, with neither, all. */
struct nsgx_scope {
	struct pid *pid;
	struct cgroup *cgroup;
	/* In pages. */
	unsigned long limit;
	unsigned long used;
};

enum nsgx_purpose {
	NSGX_TO_GROW,
	NSGX_TO_RELOAD,
	/* Nobody is waiting, so nothing is evicted for it. */
	NSGX_TO_PREFETCH,
};

/* Consecutive pages. */
struct nsgx_run {
	pgoff_t first;
	unsigned long count;
};

/* limits.c */
bool nsgx_scope_covers(const struct nsgx_scope *scope, const struct nsgx_enclave *enclave);
void nsgx_narrow_scope(struct nsgx_scope *scope, const struct nsgx_enclave *enclave);
void nsgx_limits_exit(void);

/* Negative once a limit has been lowered below what is in use. */
static inline long nsgx_scope_room(const struct nsgx_scope *scope)
{
	return scope->limit - scope->used;
}

/* reclaim.c */
long nsgx_epc_reserve(struct nsgx_enclave *enclave, unsigned long pages, enum nsgx_purpose purpose);
void nsgx_epc_release(struct nsgx_enclave *enclave, unsigned long pages);
int nsgx_reclaim_init(void);
void nsgx_reclaim_exit(void);

/* paging.c */
bool nsgx_is_evicted(struct nsgx_enclave *enclave, pgoff_t index);
unsigned int nsgx_run_to_load(struct nsgx_enclave *enclave, pgoff_t index,
			      bool (*fits)(struct nsgx_enclave *, pgoff_t));
int nsgx_pages_prefetch(struct nsgx_enclave *enclave, pgoff_t first, pgoff_t last);
int nsgx_page_augment(struct nsgx_enclave *enclave, pgoff_t index, bool await_store);
int nsgx_page_load(struct nsgx_enclave *enclave, pgoff_t index);
unsigned int nsgx_pages_evict(struct nsgx_enclave *enclave, struct nsgx_batch *batch,
			      unsigned int count);
struct page *nsgx_backing_get(struct nsgx_enclave *enclave, pgoff_t index);
void nsgx_backing_drop(struct nsgx_enclave *enclave, pgoff_t first, unsigned long count);
void nsgx_backing_drop_later(struct nsgx_enclave *enclave, struct nsgx_run *run, pgoff_t index);
int nsgx_backing_read(struct nsgx_enclave *enclave, pgoff_t index, struct page *to);
int nsgx_backing_write(struct nsgx_enclave *enclave, pgoff_t index, struct page *from);

#endif /* NSGX_PAGING_H */
