// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Threads that wait for a page which is still on the source, and the agent's view of them. */

#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration/migration.h"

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

bool nsgx_is_learned(struct nsgx_arrival *arrival, unsigned long group)
{
	return group < arrival->learned_below || xa_load(&arrival->learned, group);
}

static bool has_learned_nothing(struct nsgx_enclave *enclave)
{
	lockdep_assert_held(&enclave->lock);
	return xa_empty(&enclave->arrival->learned);
}

static bool is_complete(struct nsgx_enclave *enclave)
{
	struct nsgx_arrival *arrival = enclave->arrival;

	guard(mutex)(&enclave->lock);
	return !arrival->unlearned_groups && !arrival->missing_pages;
}

static enum lack lack_of(struct nsgx_enclave *enclave, const struct demand *demand)
{
	struct nsgx_page *page = xa_load(&enclave->pages, demand->index);

	if (!nsgx_is_learned(enclave->arrival, demand->index / NSGX_GROUP))
		return ITS_GROUP;
	return demand->content && page && page->state == NSGX_PAGE_MISSING ? ITS_CONTENT : NOTHING;
}

static int await_page(struct nsgx_enclave *enclave, pgoff_t index, bool content)
{
	struct demand demand = { .index = index, .content = content };
	struct nsgx_arrival *arrival = enclave->arrival;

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

/* A demand whose group has come, but not its content, is reported to the agent again. */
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

/* A migration must not wait for a page that is gone. */
static void missing_page_erased(struct nsgx_enclave *enclave)
{
	enclave->arrival->missing_pages--;
	nsgx_meet_demands(enclave);
}

static void free_arrival(struct nsgx_enclave *enclave)
{
	xa_destroy(&enclave->arrival->learned);
	kfree(enclave->arrival);
}

static const struct nsgx_arrival_hooks hooks = {
	.await_page = await_page,
	.is_complete = is_complete,
	.free = free_arrival,
	.has_learned_nothing = has_learned_nothing,
	.missing_page_erased = missing_page_erased,
};

int nsgx_arrival_attach(struct nsgx_enclave *enclave)
{
	struct nsgx_arrival *arrival = kzalloc(sizeof(*arrival), GFP_KERNEL);

	if (!arrival)
		return -ENOMEM;
	xa_init(&arrival->learned);
	INIT_LIST_HEAD(&arrival->demands);
	init_waitqueue_head(&arrival->changed);
	enclave->arrival = arrival;
	enclave->arrival_hooks = &hooks;
	return 0;
}

static bool is_unreported(const struct demand *demand)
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
		if (!is_unreported(demand) || answer->count == NESTEDSGX_MAX_DEMANDS)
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
		if (is_unreported(demand))
			return DEFAULT_POLLMASK | EPOLLPRI;
	}
	return DEFAULT_POLLMASK;
}
