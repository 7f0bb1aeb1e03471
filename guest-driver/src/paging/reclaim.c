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

/* One attempt to make room. */
struct sweep {
	/* Whom the room is for, and the enclaves among which it is made. */
	const struct nsgx_enclave *requester;
	const struct nsgx_scope *scope;
	struct nsgx_batch batch;
	/* How many pages the clock's hand has passed. */
	unsigned long seen;
	bool only_idle;
};

/*
 * Fills the batch with pages from the clock's hand on. True if the enclave's turn
 * is over, as it must be even for one that keeps adding pages ahead of the hand.
 */
static bool pick_pages(struct sweep *sweep, struct nsgx_enclave *enclave, unsigned int *count)
{
	struct page *backing;
	unsigned long index;

	if (!enclave->turn_left)
		enclave->turn_left = enclave->resident;
	for (*count = 0; *count < sweep->batch.capacity && enclave->turn_left;
	     enclave->turn_left--, sweep->seen++) {
		index = enclave->clock_hand;
		if (!xa_find(&enclave->pages, &index, ULONG_MAX, NSGX_RESIDENT)) {
			enclave->clock_hand = 0;
			return true;
		}
		enclave->clock_hand = index + 1;

		backing = nsgx_backing_get_for(enclave, index, sweep->requester);
		if (IS_ERR(backing)) {
			sweep->seen += enclave->resident;
			return true;
		}
		sweep->batch.pages[*count] = backing;
		sweep->batch.ops[(*count)++] = (struct nsgx_page_op){
			.offset = PFN_PHYS(index),
			.address = PFN_PHYS(page_to_pfn(backing)),
			.flags = sweep->only_idle ? NSGX_PAGE_FLAG_ONLY_IDLE : 0,
		};
	}
	return !enclave->turn_left;
}

static void end_turn(struct nsgx_enclave *enclave)
{
	spin_lock(&nsgx_enclaves_lock);
	list_move_tail(&enclave->link, &nsgx_enclaves);
	spin_unlock(&nsgx_enclaves_lock);
}

/* Another user's thread may be slow to let go of its lock, so that is awaited only at the last. */
static bool lock_victim(const struct sweep *sweep, struct nsgx_enclave *enclave)
{
	if (sweep->only_idle && enclave->owner.user != sweep->requester->owner.user)
		return mutex_trylock(&enclave->lock);
	return !mutex_lock_killable(&enclave->lock);
}

static unsigned int sweep_enclave(struct sweep *sweep, struct nsgx_enclave *enclave)
{
	unsigned int count;

	if (!lock_victim(sweep, enclave)) {
		sweep->seen += min(READ_ONCE(enclave->resident), EVICTION_BATCH);
		end_turn(enclave);
		return 0;
	}
	nsgx_gather_end(enclave);
	if (pick_pages(sweep, enclave, &count)) {
		enclave->turn_left = 0;
		end_turn(enclave);
	}
	count = nsgx_pages_evict(enclave, &sweep->batch, count);
	mutex_unlock(&enclave->lock);
	return count;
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
static unsigned long make_room(const struct nsgx_enclave *requester, const struct nsgx_scope *scope,
			       unsigned long goal)
{
	struct sweep sweep = { requester, scope };
	struct nsgx_enclave *enclave;
	unsigned long evicted = 0;

	if (nsgx_batch_alloc(&sweep.batch, goal))
		return 0;
	while (evicted < goal && !fatal_signal_pending(current)) {
		sweep.only_idle = sweep.seen < IDLE_ONLY_TURNS * scope->used;
		/* Pages in use go only when there are no others. */
		if (!sweep.only_idle &&
		    (evicted || sweep.seen > (IDLE_ONLY_TURNS + 1) * scope->used))
			break;
		enclave = get_victim(scope);
		if (!enclave)
			break;
		evicted += sweep_enclave(&sweep, enclave);
		nsgx_enclave_put(enclave);
		cond_resched();
	}
	nsgx_batch_free(&sweep.batch);
	return evicted;
}

/* Reloading frees as much memory as it takes, so it can go on when growth cannot. */
static bool memory_is_short(void)
{
	return si_mem_available() + get_nr_swap_pages() < totalram_pages() / SPARE_MEMORY_SHARE;
}

static int refuse_growth(const struct nsgx_enclave *enclave)
{
	/* `nestedsgx run` looks for these words. */
	pr_err_ratelimited("no memory is left for evicted pages, so enclaves cannot grow\n");
	return nsgx_shortage(enclave, NSGX_MEMORY);
}

/* As nsgx_epc_try_reserve(), after evicting if that is still needed. */
static long evict_and_reserve(struct nsgx_enclave *enclave, unsigned long pages,
			      struct nsgx_scope *scope, unsigned long *evicted)
{
	unsigned long goal = min(max(pages, EVICTION_BATCH),
				 DIV_ROUND_UP(scope->limit, NSGX_EVICTION_SHARE));
	struct mutex *lock = &enclave->owner.user->reclaim_lock;
	long reserved;

	if (mutex_lock_killable(lock))
		return -EINTR;
	/* Whoever held the lock may have made room for us too. */
	reserved = nsgx_epc_try_reserve(enclave, pages, false, scope);
	if (!reserved) {
		*evicted = make_room(enclave, scope, goal);
		reserved = nsgx_epc_try_reserve(enclave, pages, true, scope);
	}
	mutex_unlock(lock);
	return reserved;
}

/*
 * Returns how many pages it reserved, from 1 to @pages, or -EINTR or -ENOMEM. Only
 * growth can get -EDQUOT. nsgx_epc_unreserve() must follow a reservation.
 */
long nsgx_epc_reserve(struct nsgx_enclave *enclave, unsigned long pages, enum nsgx_purpose purpose)
{
	unsigned long deadline = jiffies + RESERVE_TIMEOUT;
	bool is_growth = purpose == NSGX_TO_GROW;
	struct nsgx_scope scope;

	while (!fatal_signal_pending(current)) {
		long reserved = nsgx_epc_try_reserve(enclave, pages, false, &scope);
		unsigned long evicted = 0;

		if (!reserved && (is_growth ? memory_is_short() : purpose == NSGX_TO_PREFETCH)) {
			reserved = nsgx_epc_try_reserve(enclave, pages, true, &scope);
			if (!reserved)
				return is_growth ? refuse_growth(enclave) : -ENOMEM;
		} else if (!reserved) {
			reserved = evict_and_reserve(enclave, pages, &scope, &evicted);
		}
		if (reserved && reserved != -EAGAIN)
			return reserved;

		if (evicted || reserved == -EAGAIN)
			deadline = jiffies + RESERVE_TIMEOUT;
		else if (time_after(jiffies, deadline))
			return is_growth ? nsgx_memory_shortage(enclave) : -ENOMEM;
		if (!evicted)
			schedule_timeout_killable(1);
	}
	return -EINTR;
}
