// SPDX-License-Identifier: GPL-2.0 OR MIT
/* An enclave's lifetime, and the record of its pages. */

#include <linux/cgroup.h>
#include <linux/file.h>
#include <linux/memcontrol.h>
#include <linux/slab.h>

#include "pager.h"
#include "paging.h"

LIST_HEAD(nsgx_enclaves);
DEFINE_SPINLOCK(nsgx_enclaves_lock);

struct nsgx_enclave *nsgx_enclave_alloc(struct inode *inode)
{
	struct nsgx_enclave *enclave = kzalloc(sizeof(*enclave), GFP_KERNEL_ACCOUNT);

	if (!enclave)
		return NULL;
	kref_init(&enclave->ref);
	mutex_init(&enclave->lock);
	mutex_init(&enclave->scratch_lock);
	xa_init_flags(&enclave->pages, XA_FLAGS_ACCOUNT);
	address_space_init_once(&enclave->mapping);
	enclave->mapping.host = inode;
	enclave->mapping.a_ops = inode->i_mapping->a_ops;
	return enclave;
}

static struct nsgx_owner get_current_owner(void)
{
	struct nsgx_owner owner = {
		.pid = get_pid(task_tgid(current)),
		.uid = current_euid(),
		.memcg = get_mem_cgroup_from_mm(current->mm),
	};

	rcu_read_lock();
	do {
		owner.cgroup = task_dfl_cgroup(current);
	} while (!cgroup_tryget(owner.cgroup));
	rcu_read_unlock();
	return owner;
}

static void put_owner(const struct nsgx_owner *owner)
{
	if (!owner->pid)
		return;
	mem_cgroup_put(owner->memcg);
	cgroup_put(owner->cgroup);
	put_pid(owner->pid);
}

/* The first process to enter an adopted enclave takes it over from the agent. */
void nsgx_enclave_claim(struct nsgx_enclave *enclave)
{
	struct nsgx_owner owner;

	if (!nsgx_is(enclave, NSGX_UNCLAIMED) ||
	    !test_and_clear_bit(NSGX_UNCLAIMED, &enclave->flags))
		return;
	owner = get_current_owner();
	guard(mutex)(&enclave->lock);
	spin_lock(&nsgx_enclaves_lock);
	enclave->former_owner = enclave->owner;
	enclave->owner = owner;
	spin_unlock(&nsgx_enclaves_lock);
}

/* The caller becomes its owner. */
void nsgx_enclave_publish(struct nsgx_enclave *enclave)
{
	enclave->owner = get_current_owner();

	spin_lock(&nsgx_enclaves_lock);
	list_add_tail(&enclave->link, &nsgx_enclaves);
	spin_unlock(&nsgx_enclaves_lock);

	/* Pairs with nsgx_is(). */
	smp_mb__before_atomic();
	set_bit(NSGX_CREATED, &enclave->flags);
}

static void destroy(struct nsgx_enclave *enclave)
{
	struct nsgx_page *page;
	unsigned long index;
	u32 status;

	nsgx_pager_detach(enclave);
	do {
		cond_resched();
		status = nsgx_call(NSGX_CALL_DESTROY, &(struct nsgx_args){ enclave->id });
	} while (status == NSGX_STATUS_INCOMPLETE);
	WARN(status, "enclave %llu was not destroyed: status %#x\n", enclave->id, status);

	nsgx_epc_release(enclave, enclave->resident);
	spin_lock(&nsgx_enclaves_lock);
	list_del(&enclave->link);
	spin_unlock(&nsgx_enclaves_lock);

	xa_for_each(&enclave->pages, index, page) {
		kfree(page);
		cond_resched();
	}
	xa_destroy(&enclave->pages);
	fput(enclave->backing);
	put_owner(&enclave->owner);
	put_owner(&enclave->former_owner);
}

static void release(struct kref *ref)
{
	struct nsgx_enclave *enclave = container_of(ref, struct nsgx_enclave, ref);

	if (nsgx_is(enclave, NSGX_CREATED))
		destroy(enclave);
	if (enclave->scratch)
		__free_page(enclave->scratch);
	nsgx_arrival_free(enclave->arrival);
	kfree(enclave);
}

void nsgx_enclave_put(struct nsgx_enclave *enclave)
{
	might_sleep();
	kref_put(&enclave->ref, release);
}

bool nsgx_range_is_valid(const struct nsgx_enclave *enclave, u64 offset, u64 length)
{
	return length && PAGE_ALIGNED(offset | length) &&
	       offset < enclave->size && length <= enclave->size - offset;
}

/* Records a page that is not yet resident. -EBUSY if there is one already. */
int nsgx_page_insert(struct nsgx_enclave *enclave, pgoff_t index, u8 type, u8 max_access)
{
	gfp_t gfp = GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN;
	struct nsgx_page *page = kzalloc(sizeof(*page), gfp);
	int err;

	lockdep_assert_held(&enclave->lock);
	if (!page)
		return -ENOMEM;
	page->type = type;
	page->max_access = max_access;
	err = xa_insert(&enclave->pages, index, page, gfp);
	if (err)
		kfree(page);
	return err;
}

void nsgx_page_erase(struct nsgx_enclave *enclave, pgoff_t index)
{
	struct nsgx_page *page;

	nsgx_copy_forget(enclave, index);
	if (xa_get_mark(&enclave->pages, index, NSGX_RESIDENT))
		nsgx_page_set_resident(enclave, index, false);
	page = xa_erase(&enclave->pages, index);
	/* A migration must not wait for a page that is gone. */
	if (page && page->state == NSGX_PAGE_MISSING) {
		enclave->arrival->missing_pages--;
		nsgx_meet_demands(enclave);
	}
	kfree(page);
}

/* A page that comes in uses up a reservation. One that goes gives it back. */
void nsgx_page_set_resident(struct nsgx_enclave *enclave, pgoff_t index, bool resident)
{
	lockdep_assert_held(&enclave->lock);
	if (resident) {
		if (enclave->pager)
			nsgx_note_load(enclave, index);
		xa_set_mark(&enclave->pages, index, NSGX_RESIDENT);
		WRITE_ONCE(enclave->resident, enclave->resident + 1);
	} else {
		xa_clear_mark(&enclave->pages, index, NSGX_RESIDENT);
		WRITE_ONCE(enclave->resident, enclave->resident - 1);
		nsgx_epc_release(enclave, 1);
	}
}
