// SPDX-License-Identifier: GPL-2.0 OR MIT
/* How much EPC each enclave has, and the limits that the operator sets as module parameters. */

#include <linux/cgroup.h>
#include <linux/moduleparam.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/sysfs.h>

#include "enclave/enclave.h"

/* One instruction can need a TCS, an SSA frame, code and several operands at once. */
#define LEAST_LIMIT SZ_256K

/* Under nsgx_enclaves_lock. */
static unsigned long charged;

/* In pages. Zero is no limit. */
static unsigned long process_limit;
/* Pages, by the cgroup's id, which is never used again. */
static DEFINE_XARRAY(cgroup_limits);

bool nsgx_scope_covers(const struct nsgx_scope *scope, const struct nsgx_enclave *enclave)
{
	if (scope->pid)
		return enclave->owner.pid == scope->pid;
	return !scope->cgroup || cgroup_is_descendant(enclave->owner.cgroup, scope->cgroup);
}

/* Negative once a limit has been lowered below what is in use. */
static long room_in(const struct nsgx_scope *scope)
{
	return scope->limit - scope->used;
}

static void prefer_if_tighter(struct nsgx_scope *scope, struct nsgx_scope other)
{
	struct nsgx_enclave *enclave;

	if (!other.limit)
		return;
	list_for_each_entry(enclave, &nsgx_enclaves, link) {
		if (nsgx_scope_covers(&other, enclave))
			other.used += enclave->charged;
	}
	/* On a tie, pages come from the narrower scope, and its neighbours keep theirs. */
	if (room_in(&other) <= room_in(scope))
		*scope = other;
}

/* Replaces @scope by whichever limit on @enclave leaves the least room. */
static void narrow_scope(struct nsgx_scope *scope, const struct nsgx_enclave *enclave)
{
	lockdep_assert_held(&nsgx_enclaves_lock);

	for (int level = 0; level <= enclave->owner.cgroup->level; level++) {
		struct cgroup *cgroup = cgroup_ancestor(enclave->owner.cgroup, level);
		unsigned long limit = xa_to_value(xa_load(&cgroup_limits, cgroup_id(cgroup)));

		prefer_if_tighter(scope, (struct nsgx_scope){ .cgroup = cgroup, .limit = limit });
	}
	prefer_if_tighter(scope, (struct nsgx_scope){ .pid = enclave->owner.pid,
						      .limit = READ_ONCE(process_limit) });
}

/*
 * Reserves @pages, or as much as one eviction would free, or with @settle
 * whatever there is. Leaves the tightest of the enclave's scopes in @scope.
 * -EAGAIN while the user's other threads have all that the user may reserve.
 */
long nsgx_epc_try_reserve(struct nsgx_enclave *enclave, long pages, bool settle,
			  struct nsgx_scope *scope)
{
	long room;

	spin_lock(&nsgx_enclaves_lock);
	pages = min(pages, nsgx_share_left(enclave, NSGX_RESERVATIONS));
	if (pages <= 0) {
		spin_unlock(&nsgx_enclaves_lock);
		return -EAGAIN;
	}
	*scope = (struct nsgx_scope){ .limit = nsgx_machine.epc_free, .used = charged };
	narrow_scope(scope, enclave);
	room = max(room_in(scope), 0);
	if (room < pages)
		pages = settle || room >= scope->limit / NSGX_EVICTION_SHARE ? room : 0;
	enclave->charged += pages;
	charged += pages;
	nsgx_account(enclave, NSGX_RESERVATIONS, pages);
	spin_unlock(&nsgx_enclaves_lock);
	return pages;
}

/* Ends a reservation, of which @used pages have become resident. */
void nsgx_epc_unreserve(struct nsgx_enclave *enclave, unsigned long reserved, unsigned long used)
{
	spin_lock(&nsgx_enclaves_lock);
	nsgx_account(enclave, NSGX_RESERVATIONS, -reserved);
	enclave->charged -= reserved - used;
	charged -= reserved - used;
	spin_unlock(&nsgx_enclaves_lock);
}

/* Gives back the frames of pages that were resident. */
void nsgx_epc_release(struct nsgx_enclave *enclave, unsigned long pages)
{
	spin_lock(&nsgx_enclaves_lock);
	enclave->charged -= pages;
	charged -= pages;
	spin_unlock(&nsgx_enclaves_lock);
}

static int parse_limit(const char *text, unsigned long *pages)
{
	char *end;
	u64 bytes = memparse(skip_spaces(text), &end);

	if (!isdigit(*skip_spaces(text)) || *skip_spaces(end) || (bytes && bytes < LEAST_LIMIT)) {
		pr_err("an EPC limit is a size of at least %dK, such as 64M, or 0 for none\n",
		       LEAST_LIMIT / SZ_1K);
		return -EINVAL;
	}
	*pages = PHYS_PFN(bytes);
	return 0;
}

static int set_process_limit(const char *text, const struct kernel_param *parameter)
{
	unsigned long pages;
	int err = parse_limit(text, &pages);

	if (!err)
		WRITE_ONCE(process_limit, pages);
	return err;
}

static int get_process_limit(char *buffer, const struct kernel_param *parameter)
{
	return sysfs_emit(buffer, "%llu\n", PFN_PHYS(process_limit));
}

static const struct kernel_param_ops process_limit_operations = {
	.set = set_process_limit,
	.get = get_process_limit,
};
module_param_cb(process_limit, &process_limit_operations, NULL, 0644);
MODULE_PARM_DESC(process_limit, "The most EPC for the enclaves that one process creates (0: no limit)");

static int set_cgroup_limit(const char *text, const struct kernel_param *parameter)
{
	char *copy __free(kfree) = kstrdup(text, GFP_KERNEL);
	struct cgroup *cgroup;
	unsigned long pages;
	char *path, *size;
	int err;

	if (!copy)
		return -ENOMEM;
	path = strim(copy);
	size = strrchr(path, ' ');
	if (!size) {
		pr_err("a cgroup's limit is its path and a size, such as \"/web 64M\"\n");
		return -EINVAL;
	}
	*size++ = '\0';
	err = parse_limit(size, &pages);
	if (err)
		return err;

	cgroup = cgroup_get_from_path(strim(path));
	if (IS_ERR(cgroup))
		return PTR_ERR(cgroup);
	err = xa_err(xa_store(&cgroup_limits, cgroup_id(cgroup),
			      pages ? xa_mk_value(pages) : NULL, GFP_KERNEL));
	cgroup_put(cgroup);
	return err;
}

static int get_cgroup_limits(char *buffer, const struct kernel_param *parameter)
{
	char *path __free(kfree) = kmalloc(PATH_MAX, GFP_KERNEL);
	unsigned long id;
	int length = 0;
	void *limit;

	if (!path)
		return -ENOMEM;
	xa_for_each(&cgroup_limits, id, limit) {
		struct cgroup *cgroup = cgroup_get_from_id(id);

		if (IS_ERR(cgroup))
			continue;
		if (cgroup_path_ns(cgroup, path, PATH_MAX, current->nsproxy->cgroup_ns) > 0)
			length += scnprintf(buffer + length, PAGE_SIZE - length, "%s %llu\n",
					    path, PFN_PHYS(xa_to_value(limit)));
		cgroup_put(cgroup);
	}
	return length;
}

static const struct kernel_param_ops cgroup_limit_operations = {
	.set = set_cgroup_limit,
	.get = get_cgroup_limits,
};
module_param_cb(cgroup_limits, &cgroup_limit_operations, NULL, 0644);
MODULE_PARM_DESC(cgroup_limits, "\"PATH SIZE\": the most EPC for the enclaves created in a cgroup (0: no limit)");

void nsgx_limits_exit(void)
{
	xa_destroy(&cgroup_limits);
}
