// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Who gets the EPC. Pages are reserved before they are asked of the monitor,
 * and whoever finds no room makes some, with a second-chance clock that runs
 * through each enclave's pages and then on to the next enclave.
 */

#include <linux/sched/signal.h>
#include <linux/swap.h>

#include "paging/paging.h"

/* Evict at least this many for a round trip. */
#define EVICTION_BATCH		256UL
/* The first turn of the clock may do no more than clear the marks of use. */
#define IDLE_ONLY_TURNS		2
/* How long to wait for pages that are in use, or on their way back. */
#define RESERVE_TIMEOUT		(2 * HZ)
/* The share of RAM that growing enclaves leave for everything else. */
#define SPARE_MEMORY_SHARE	16

static DEFINE_MUTEX(reclaim_lock);
static struct nsgx_batch victims;

/*
 * Lists up to @limit pages from the clock's hand on. True if the enclave's turn
 * is over, as it must be even for one that keeps adding pages ahead of the hand.
 */
static bool pick_pages(struct nsgx_enclave *enclave, unsigned int limit, bool only_idle,
		       unsigned int *count, unsigned long *seen)
{
	struct page *backing;
	unsigned long index;

	if (!enclave->turn_left)
		enclave->turn_left = enclave->resident;
	for (*count = 0; *count < limit && enclave->turn_left; enclave->turn_left--, ++*seen) {
		index = enclave->clock_hand;
		if (!xa_find(&enclave->pages, &index, ULONG_MAX, NSGX_RESIDENT)) {
			enclave->clock_hand = 0;
			return true;
		}
		enclave->clock_hand = index + 1;

		backing = nsgx_backing_get(enclave, index);
		if (IS_ERR(backing)) {
			*seen += enclave->resident;
			return true;
		}
		victims.pages[*count] = backing;
		victims.ops[(*count)++] = (struct nsgx_page_op){
			.offset = PFN_PHYS(index),
			.address = PFN_PHYS(page_to_pfn(backing)),
			.flags = only_idle ? NSGX_PAGE_FLAG_ONLY_IDLE : 0,
		};
	}
	return !enclave->turn_left;
}

static unsigned int sweep_enclave(struct nsgx_enclave *enclave, unsigned int limit,
				  bool only_idle, unsigned long *seen)
{
	unsigned int count;

	guard(mutex)(&enclave->lock);

	nsgx_gather_end(enclave);
	if (pick_pages(enclave, limit, only_idle, &count, seen)) {
		enclave->turn_left = 0;
		spin_lock(&nsgx_enclaves_lock);
		list_move_tail(&enclave->link, &nsgx_enclaves);
		spin_unlock(&nsgx_enclaves_lock);
	}
	return nsgx_pages_evict(enclave, &victims, count);
}

static struct nsgx_enclave *get_victim(const struct nsgx_scope *scope)
{
	struct nsgx_enclave *enclave, *victim = NULL;

	spin_lock(&nsgx_enclaves_lock);
	list_for_each_entry(enclave, &nsgx_enclaves, link) {
		if (READ_ONCE(enclave->resident) && nsgx_scope_covers(scope, enclave) &&
		    kref_get_unless_zero(&enclave->ref)) {
			victim = enclave;
			break;
		}
	}
	spin_unlock(&nsgx_enclaves_lock);
	return victim;
}

/* Tries to evict @goal pages of @scope, and returns how many it did. */
static unsigned long sweep(const struct nsgx_scope *scope, unsigned long goal)
{
	unsigned long evicted = 0, seen = 0;
	struct nsgx_enclave *enclave;

	while (evicted < goal && !fatal_signal_pending(current)) {
		bool only_idle = seen < IDLE_ONLY_TURNS * scope->used;

		/* Pages in use go only when there are no others. */
		if (!only_idle && (evicted || seen > (IDLE_ONLY_TURNS + 1) * scope->used))
			break;
		enclave = get_victim(scope);
		if (!enclave)
			break;
		evicted += sweep_enclave(enclave, min(goal, victims.capacity), only_idle, &seen);
		nsgx_enclave_put(enclave);
		cond_resched();
	}
	return evicted;
}

/* Reloading frees as much memory as it takes, so it can go on when growth cannot. */
static bool memory_is_short(void)
{
	return si_mem_available() + get_nr_swap_pages() < totalram_pages() / SPARE_MEMORY_SHARE;
}

/* Returns how many pages it reserved, from 1 to @pages, or -ENOMEM or -EINTR. */
long nsgx_epc_reserve(struct nsgx_enclave *enclave, unsigned long pages, enum nsgx_purpose purpose)
{
	unsigned long deadline = jiffies + RESERVE_TIMEOUT;
	struct nsgx_scope scope;
	long reserved;

	while (!(reserved = nsgx_epc_try_reserve(enclave, pages, false, &scope))) {
		unsigned long goal = min(max(pages, EVICTION_BATCH),
					 DIV_ROUND_UP(scope.limit, NSGX_EVICTION_SHARE));
		unsigned long evicted = 0;

		if (purpose == NSGX_TO_PREFETCH || (purpose == NSGX_TO_GROW && memory_is_short())) {
			reserved = nsgx_epc_try_reserve(enclave, pages, true, &scope);
			/* `nestedsgx run` looks for these words. */
			if (!reserved && purpose == NSGX_TO_GROW)
				pr_err_ratelimited("no memory is left for evicted pages, so enclaves cannot grow\n");
			return reserved ?: -ENOMEM;
		}
		if (fatal_signal_pending(current) || mutex_lock_killable(&reclaim_lock))
			return -EINTR;
		/* Whoever held the lock may have made room for us too. */
		reserved = nsgx_epc_try_reserve(enclave, pages, false, &scope);
		if (!reserved) {
			evicted = sweep(&scope, goal);
			reserved = nsgx_epc_try_reserve(enclave, pages, true, &scope);
		}
		mutex_unlock(&reclaim_lock);

		if (reserved)
			break;
		if (evicted) {
			deadline = jiffies + RESERVE_TIMEOUT;
			continue;
		}
		if (time_after(jiffies, deadline))
			return -ENOMEM;
		schedule_timeout_killable(1);
	}
	return reserved;
}

int __init nsgx_reclaim_init(void)
{
	return nsgx_batch_alloc(&victims, NSGX_MAX_BATCH);
}

void nsgx_reclaim_exit(void)
{
	nsgx_batch_free(&victims);
}
