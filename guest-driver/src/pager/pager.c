// SPDX-License-Identifier: GPL-2.0 OR MIT
/* A pager as a file, its lifetime, and the sampling that tells which pages should stay near. */

#include <linux/anon_inodes.h>
#include <linux/capability.h>
#include <linux/ctype.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "pager/pager.h"

/* Obsolete copies wake nobody. They go with the next write, or after this long. */
#define TIDY_INTERVAL (2 * HZ)

static void release(struct kref *ref)
{
	struct nsgx_pager *pager = container_of(ref, struct nsgx_pager, ref);
	struct nsgx_obsolete *note, *later;

	list_for_each_entry_safe(note, later, &pager->obsolete, link)
		kfree(note);
	kfree(pager);
}

static void detach(struct nsgx_enclave *enclave)
{
	struct nsgx_pager *pager = enclave->pager;

	spin_lock(&nsgx_enclaves_lock);
	pager->enclave = NULL;
	spin_unlock(&nsgx_enclaves_lock);
	nsgx_pager_wake_all(pager);
	kref_put(&pager->ref, release);
}

DEFINE_FREE(enclave, struct nsgx_enclave *, if (_T) nsgx_enclave_put(_T))

static struct nsgx_enclave *get_enclave(struct nsgx_pager *pager)
{
	struct nsgx_enclave *enclave;

	spin_lock(&nsgx_enclaves_lock);
	enclave = pager->enclave;
	if (enclave && !kref_get_unless_zero(&enclave->ref))
		enclave = NULL;
	spin_unlock(&nsgx_enclaves_lock);
	return enclave;
}

/* The enclave is not held while we sleep, or it could never end. */
static int await_work(struct nsgx_pager *pager, struct nsgx_transfer *transfer, bool to_write)
{
	wait_queue_head_t *queue = to_write ? &pager->for_backlog : &pager->for_wants;
	atomic_t *events = to_write ? &pager->backlog : &pager->wants;

	for (;;) {
		int seen = atomic_read_acquire(events);
		struct nsgx_enclave *enclave;
		bool found;

		if (READ_ONCE(pager->info.state) >= NESTEDSGX_PAGER_GATHERED)
			return -ENOENT;
		enclave = get_enclave(pager);
		if (!enclave)
			return -ENOENT;
		found = to_write ? nsgx_pager_take(enclave, transfer) :
				   nsgx_pager_list_wanted(enclave, transfer);
		nsgx_enclave_put(enclave);
		if (found)
			return 0;
		wait_event_interruptible_timeout(*queue, atomic_read(events) != seen,
						 TIDY_INTERVAL);
		if (signal_pending(current))
			return -EINTR;
	}
}

/* The monitor's calls take offsets as they are, and a page must not be named twice. */
static int hand_in(struct nsgx_pager *pager, struct nsgx_transfer *transfer, bool is_supply)
{
	struct nsgx_enclave *enclave __free(enclave) = get_enclave(pager);

	if (!enclave)
		return -ENOENT;
	for (unsigned int i = 0; i < transfer->request.count; i++) {
		const struct nestedsgx_sealed_page *entry = &transfer->entries[i];

		if (entry->reserved || !nsgx_range_is_valid(enclave, entry->offset, PAGE_SIZE) ||
		    (is_supply && i && entry->offset <= entry[-1].offset))
			return -EINVAL;
	}
	return is_supply ? nsgx_pager_supply(enclave, transfer) :
			   nsgx_pager_stored(enclave, transfer);
}

static long move_pages(struct nsgx_pager *pager, unsigned int command, void __user *argument)
{
	bool is_take = command == NESTEDSGX_IOC_PAGER_TAKE;
	bool is_supply = command == NESTEDSGX_IOC_PAGER_SUPPLY;
	struct nsgx_transfer transfer;
	struct nestedsgx_pages *request = &transfer.request;
	int err = nsgx_transfer_read(&transfer, argument, 0);

	if (!err && !request->count)
		err = -EINVAL;
	if (!err && (is_take || is_supply))
		err = nsgx_transfer_pin(&transfer, is_take);
	if (!err && (is_take || command == NESTEDSGX_IOC_PAGER_WANTED))
		err = await_work(pager, &transfer, is_take);
	else if (!err)
		err = hand_in(pager, &transfer, is_supply);
	if (!err && (copy_to_user(u64_to_user_ptr(request->entries), transfer.entries,
				  request->count * sizeof(*transfer.entries)) ||
		     copy_to_user(argument, request, sizeof(*request))))
		err = -EFAULT;
	nsgx_transfer_end(&transfer, is_take);
	return err;
}

/* What is due stays in the backing file, as any other enclave's evicted pages do. */
static void stop_writing(struct nsgx_enclave *enclave, u64 state)
{
	struct nsgx_page *page;
	unsigned long index;

	xa_for_each_marked(&enclave->pages, index, page, NSGX_DUE)
		xa_clear_mark(&enclave->pages, index, NSGX_DUE);
	enclave->pager->info.backlog = 0;
	nsgx_pager_set_state(enclave->pager, state);
}

static long gather(struct nsgx_enclave *enclave)
{
	if (!nsgx_has_arrived(enclave))
		return -EBUSY;
	guard(mutex)(&enclave->lock);
	if (enclave->pager->info.state == NESTEDSGX_PAGER_SPLIT)
		stop_writing(enclave, NESTEDSGX_PAGER_GATHERING);
	return 0;
}

static long lose(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nestedsgx_cause cause;

	if (copy_from_user(&cause, argument, sizeof(cause)))
		return -EFAULT;
	cause.text[sizeof(cause.text) - 1] = '\0';
	for (char *letter = cause.text; *letter; letter++) {
		if (!isascii(*letter) || !isprint(*letter))
			*letter = '?';
	}

	guard(mutex)(&enclave->lock);
	if (enclave->pager->info.state >= NESTEDSGX_PAGER_GATHERED)
		return -EALREADY;
	pr_err("enclave %llu of process %d is lost: %s\n", enclave->id, pid_nr(enclave->owner.pid),
	       cause.text);
	stop_writing(enclave, NESTEDSGX_PAGER_LOST);
	return 0;
}

static long report(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nestedsgx_pager_info info;

	scoped_guard(mutex, &enclave->lock)
		info = enclave->pager->info;
	return copy_to_user(argument, &info, sizeof(info)) ? -EFAULT : 0;
}

static long control(struct nsgx_pager *pager, unsigned int command, void __user *argument)
{
	struct nsgx_enclave *enclave __free(enclave) = get_enclave(pager);

	if (!enclave)
		return -ENOENT;
	if (command == NESTEDSGX_IOC_PAGER_INFO)
		return report(enclave, argument);
	return command == NESTEDSGX_IOC_PAGER_GATHER ? gather(enclave) : lose(enclave, argument);
}

static long pager_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	switch (command) {
	case NESTEDSGX_IOC_PAGER_WANTED:
	case NESTEDSGX_IOC_PAGER_SUPPLY:
	case NESTEDSGX_IOC_PAGER_TAKE:
	case NESTEDSGX_IOC_PAGER_STORED:
		return move_pages(file->private_data, command, (void __user *)address);
	case NESTEDSGX_IOC_PAGER_INFO:
	case NESTEDSGX_IOC_PAGER_GATHER:
	case NESTEDSGX_IOC_PAGER_LOSE:
		return control(file->private_data, command, (void __user *)address);
	default:
		return -ENOTTY;
	}
}

static int pager_release(struct inode *inode, struct file *file)
{
	struct nsgx_pager *pager = file->private_data;

	kref_put(&pager->ref, release);
	return 0;
}

static const struct file_operations pager_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = pager_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.release = pager_release,
};

static bool is_lost(const struct nsgx_enclave *enclave)
{
	return READ_ONCE(enclave->pager->info.state) == NESTEDSGX_PAGER_LOST;
}

static void batch_evicted(struct nsgx_enclave *enclave)
{
	struct nsgx_pager *pager = enclave->pager;

	if (pager->info.backlog)
		nsgx_announce(&pager->backlog, &pager->for_backlog);
}

static const struct nsgx_pager_hooks hooks = {
	.await_page = nsgx_await_far_page,
	.await_backlog = nsgx_await_backlog,
	.is_lost = is_lost,
	.detach = detach,
	.has_copy = nsgx_has_copy,
	.forget_copy = nsgx_forget_far_copy,
	.note_load = nsgx_note_load,
	.note_eviction = nsgx_note_eviction,
	.batch_evicted = batch_evicted,
};

static int attach(struct nsgx_enclave *enclave)
{
	struct nsgx_pager *pager;

	guard(mutex)(&enclave->lock);

	if (enclave->pager)
		return 0;
	pager = kzalloc(sizeof(*pager), GFP_KERNEL);
	if (!pager)
		return -ENOMEM;
	kref_init(&pager->ref);
	pager->enclave = enclave;
	INIT_LIST_HEAD(&pager->obsolete);
	init_waitqueue_head(&pager->for_wants);
	init_waitqueue_head(&pager->for_backlog);
	init_waitqueue_head(&pager->for_progress);
	nsgx_uncharge(enclave, NSGX_MEMORY, enclave->held[NSGX_MEMORY]);
	enclave->pager = pager;
	/* Pairs with nsgx_pager_hooks(). */
	smp_store_release(&enclave->pager_hooks, &hooks);
	return 0;
}

long nsgx_ioctl_open_pager(void __user *argument)
{
	struct nsgx_enclave *enclave __free(enclave) = NULL;
	struct file *file;
	int err;
	u64 id;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (copy_from_user(&id, argument, sizeof(id)))
		return -EFAULT;
	enclave = nsgx_enclave_find(id);
	err = enclave ? attach(enclave) : -ENOENT;
	if (err)
		return err;
	file = anon_inode_getfile("[nestedsgx-pager]", &pager_operations, enclave->pager, O_RDWR);
	if (!IS_ERR(file))
		kref_get(&enclave->pager->ref);
	return nsgx_install_file(file);
}

static int sample_block(struct nsgx_enclave *enclave, struct nestedsgx_use *use)
{
	unsigned long index = PHYS_PFN(use->offset), first;
	struct nsgx_page *page;

	guard(mutex)(&enclave->lock);

	if (!xa_find(&enclave->pages, &index, ULONG_MAX, XA_PRESENT))
		return -ENOENT;
	first = round_down(index, NSGX_SAMPLE_PAGES);
	use->offset = PFN_PHYS(first);
	xa_for_each_range(&enclave->pages, index, page, first, first + NSGX_SAMPLE_PAGES - 1)
		use->present[(index - first) / 8] |= BIT(index % 8);
	for (index = first; xa_find(&enclave->pages, &index, first + NSGX_SAMPLE_PAGES - 1,
				    NSGX_RESIDENT); index++)
		use->resident[(index - first) / 8] |= BIT(index % 8);
	return nsgx_errno(nsgx_call(NSGX_CALL_SAMPLE_USE, &(struct nsgx_args){
		enclave->id, use->offset, __pa(use->used) }));
}

long nsgx_ioctl_sample_use(struct nsgx_enclave *enclave, void __user *argument)
{
	struct nestedsgx_use *use __free(kfree) = kzalloc(sizeof(*use), GFP_KERNEL);

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (!use)
		return -ENOMEM;
	if (copy_from_user(&use->offset, argument, sizeof(use->offset)))
		return -EFAULT;
	return sample_block(enclave, use) ?:
	       copy_to_user(argument, use, sizeof(*use)) ? -EFAULT : 0;
}
