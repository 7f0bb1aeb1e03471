// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The pages of the monitor's tables that an enclave takes. The monitor knows no
 * users, so the driver follows how it uses them, and charges each one first.
 *
 * An enclave's EPCM is a radix tree, whose tables last as long as the enclave.
 * A view lasts from a process's first grant until the process or the enclave ends.
 */

#include <linux/hashtable.h>
#include <linux/slab.h>

#include "enclave/enclave.h"

#define LEVEL_BITS	ilog2(NSGX_TABLE_ENTRIES)
#define MOST_LEVELS	8

/* Under nsgx_enclaves_lock. */
struct view {
	struct hlist_node by_space;
	struct list_head by_enclave;
	struct nsgx_enclave *enclave;
	u64 space;
};

static DEFINE_HASHTABLE(views, 10);

/* The table at @level that leads to the page at @index. Those at level 1 describe pages. */
static unsigned long key_of(pgoff_t index, unsigned int level)
{
	return (index >> (LEVEL_BITS * level)) * MOST_LEVELS + level;
}

/* Charges for the tables that the monitor will add for a page at @index. */
int nsgx_charge_tables(struct nsgx_enclave *enclave, pgoff_t index)
{
	unsigned int levels = DIV_ROUND_UP(ilog2(PHYS_PFN(enclave->size)), LEVEL_BITS);

	lockdep_assert_held(&enclave->lock);
	if (xa_load(&enclave->tables, key_of(index, 1)))
		return 0;
	/* The root came with the enclave. */
	for (int level = levels - 1; level > 0; level--) {
		int err;

		if (xa_load(&enclave->tables, key_of(index, level)))
			continue;
		err = nsgx_charge(enclave, NSGX_TABLES, 1);
		if (err)
			return err;
		if (xa_insert(&enclave->tables, key_of(index, level), xa_mk_value(1),
			      NSGX_GFP_RECORD)) {
			nsgx_uncharge(enclave, NSGX_TABLES, 1);
			return nsgx_memory_shortage(enclave);
		}
	}
	return 0;
}

static bool has_view(const struct nsgx_enclave *enclave, u64 space)
{
	struct view *view;

	spin_lock(&nsgx_enclaves_lock);
	hash_for_each_possible(views, view, by_space, space) {
		if (view->space == space && view->enclave == enclave)
			break;
	}
	spin_unlock(&nsgx_enclaves_lock);
	return view;
}

/* Charges for the view that the monitor will make for @space, unless there is one. */
int nsgx_charge_view(struct nsgx_enclave *enclave, u64 space)
{
	struct view *view;
	bool is_first;
	int err;

	if (has_view(enclave, space))
		return 0;
	guard(mutex)(&enclave->lock);
	if (has_view(enclave, space))
		return 0;
	view = kmalloc(sizeof(*view), GFP_KERNEL_ACCOUNT);
	if (!view)
		return -ENOMEM;
	view->enclave = enclave;
	view->space = space;

	/* One view came with the enclave, so that any that was created can be entered. */
	is_first = list_empty(&enclave->views);
	err = is_first ? 0 : nsgx_charge(enclave, NSGX_TABLES, NSGX_VIEW_PAGES);
	if (err) {
		kfree(view);
		return err;
	}

	spin_lock(&nsgx_enclaves_lock);
	/* The others may have ended meanwhile. */
	if (!is_first && list_empty(&enclave->views))
		nsgx_account(enclave, NSGX_TABLES, -NSGX_VIEW_PAGES);
	hash_add(views, &view->by_space, space);
	list_add(&view->by_enclave, &enclave->views);
	spin_unlock(&nsgx_enclaves_lock);
	return 0;
}

static void remove_view(struct view *view)
{
	hash_del(&view->by_space);
	list_del(&view->by_enclave);
	if (!list_empty(&view->enclave->views))
		nsgx_account(view->enclave, NSGX_TABLES, -NSGX_VIEW_PAGES);
	kfree(view);
}

/* The monitor has released @space. */
void nsgx_forget_views(u64 space)
{
	struct hlist_node *later;
	struct view *view;

	spin_lock(&nsgx_enclaves_lock);
	hash_for_each_possible_safe(views, view, later, by_space, space) {
		if (view->space == space)
			remove_view(view);
	}
	spin_unlock(&nsgx_enclaves_lock);
}

/* The monitor has destroyed the enclave. */
void nsgx_forget_tables(struct nsgx_enclave *enclave)
{
	struct view *view, *later;

	xa_destroy(&enclave->tables);
	spin_lock(&nsgx_enclaves_lock);
	list_for_each_entry_safe(view, later, &enclave->views, by_enclave)
		remove_view(view);
	spin_unlock(&nsgx_enclaves_lock);
}
