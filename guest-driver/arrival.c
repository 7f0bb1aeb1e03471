// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Threads that wait for a page which is still on the source, and the agent's view of them. */

#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration.h"

enum lack {
	NOTHING,
	ITS_GROUP,
	ITS_CONTENT,
};

/* On the waiting thread's stack. */
struct demand {
	struct list_head link;
	pgoff_t index;
	bool content;
	enum lack lack;
	bool reported;
};

struct nsgx_arrival *nsgx_arrival_alloc(void)
{
	struct nsgx_arrival *arrival = kzalloc(sizeof(*arrival), GFP_KERNEL);

	if (arrival) {
		xa_init(&arrival->learned);
		INIT_LIST_HEAD(&arrival->demands);
		init_waitqueue_head(&arrival->changed);
	}
	return arrival;
}

void nsgx_arrival_free(struct nsgx_arrival *arrival)
{
	if (arrival)
		xa_destroy(&arrival->learned);
	kfree(arrival);
}

bool nsgx_is_learned(struct nsgx_arrival *arrival, unsigned long group)
{
	return group < arrival->learned_below || xa_load(&arrival->learned, group);
}

bool nsgx_has_learned_nothing(struct nsgx_enclave *enclave)
{
	lockdep_assert_held(&enclave->lock);
	return enclave->arrival && xa_empty(&enclave->arrival->learned);
}

bool nsgx_has_arrived(struct nsgx_enclave *enclave)
{
	struct nsgx_arrival *arrival = enclave->arrival;

	guard(mutex)(&enclave->lock);
	return !arrival || (!arrival->unlearned_groups && !arrival->missing_pages);
}

static enum lack lack_of(struct nsgx_enclave *enclave, const struct demand *demand)
{
	struct nsgx_page *page = xa_load(&enclave->pages, demand->index);

	if (!nsgx_is_learned(enclave->arrival, demand->index / NSGX_GROUP))
		return ITS_GROUP;
	return demand->content && page && page->state == NSGX_PAGE_MISSING ? ITS_CONTENT : NOTHING;
}

/*
 * Waits until it is known whether there is a page at @index and, with @content,
 * until that page is here. A signal ends the wait with -EAGAIN.
 */
int nsgx_await_page(struct nsgx_enclave *enclave, pgoff_t index, bool content)
{
	struct demand demand = { .index = index, .content = content };
	struct nsgx_arrival *arrival = enclave->arrival;

	if (!arrival)
		return 0;
	scoped_guard(mutex, &enclave->lock) {
		demand.lack = lack_of(enclave, &demand);
		if (demand.lack == NOTHING)
			return 0;
		list_add_tail(&demand.link, &arrival->demands);
	}
	wake_up_all(&arrival->changed);

	wait_event_interruptible(arrival->changed, READ_ONCE(demand.lack) == NOTHING);

	guard(mutex)(&enclave->lock);
	list_del(&demand.link);
	return demand.lack == NOTHING ? 0 : -EAGAIN;
}

/* A demand whose group has come, but not its content, is news to the agent again. */
void nsgx_meet_demands(struct nsgx_enclave *enclave)
{
	struct demand *demand;
	bool changed = false;

	lockdep_assert_held(&enclave->lock);
	list_for_each_entry(demand, &enclave->arrival->demands, link) {
		enum lack lack = lack_of(enclave, demand);

		if (lack != demand->lack) {
			WRITE_ONCE(demand->lack, lack);
			demand->reported = false;
			changed = true;
		}
	}
	if (changed)
		wake_up_all(&enclave->arrival->changed);
}

static bool is_news(const struct demand *demand)
{
	return demand->lack != NOTHING && !demand->reported;
}

static void report_demands(struct nsgx_enclave *enclave, struct nestedsgx_demands *answer)
{
	struct nsgx_arrival *arrival = enclave->arrival;
	struct demand *demand;

	guard(mutex)(&enclave->lock);

	answer->unlearned_groups = arrival->unlearned_groups;
	answer->first_unlearned = arrival->learned_below;
	answer->missing_pages = arrival->missing_pages;
	list_for_each_entry(demand, &arrival->demands, link) {
		if (answer->flags & NESTEDSGX_DEMANDS_AGAIN)
			demand->reported = false;
		if (!is_news(demand) || answer->count == NESTEDSGX_MAX_DEMANDS)
			continue;
		demand->reported = true;
		answer->offsets[answer->count++] = PFN_PHYS(demand->index) |
			(demand->lack == ITS_GROUP ? NESTEDSGX_DEMAND_UNLEARNED : 0);
	}
}

long nsgx_ioctl_demands(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nestedsgx_demands __user *request = argument;
	struct nestedsgx_demands answer = {};

	if (get_user(answer.flags, &request->flags))
		return -EFAULT;
	if (answer.flags & ~NESTEDSGX_DEMANDS_AGAIN)
		return -EINVAL;
	report_demands(enclave, &answer);
	return copy_to_user(argument, &answer, sizeof(answer)) ? -EFAULT : 0;
}

/* Apart from POLLPRI, it polls as Linux's device does, which has no poll method. */
__poll_t nsgx_poll(struct file *file, poll_table *table)
{
	struct nsgx_enclave *enclave = file->private_data;
	struct demand *demand;

	if (!enclave->arrival)
		return DEFAULT_POLLMASK;
	poll_wait(file, &enclave->arrival->changed, table);

	guard(mutex)(&enclave->lock);
	list_for_each_entry(demand, &enclave->arrival->demands, link) {
		if (is_news(demand))
			return DEFAULT_POLLMASK | EPOLLPRI;
	}
	return DEFAULT_POLLMASK;
}
