// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The list of all enclaves. */

#include <linux/cred.h>

#include "enclave/enclave.h"

LIST_HEAD(nsgx_enclaves);
DEFINE_SPINLOCK(nsgx_enclaves_lock);

/* A new reference to the initialised enclave with this id, or NULL. */
struct nsgx_enclave *nsgx_enclave_find(u64 id)
{
	struct nsgx_enclave *enclave, *found = NULL;

	spin_lock(&nsgx_enclaves_lock);
	list_for_each_entry(enclave, &nsgx_enclaves, link) {
		if (enclave->id == id && nsgx_is(enclave, NSGX_INITIALIZED) &&
		    kref_get_unless_zero(&enclave->ref)) {
			found = enclave;
			break;
		}
	}
	spin_unlock(&nsgx_enclaves_lock);
	return found;
}

/* A new reference to the enclave with the lowest id above @after, or NULL. */
struct nsgx_enclave *nsgx_enclave_next(u64 after, bool of_all_users)
{
	struct nsgx_enclave *enclave, *next;

	spin_lock(&nsgx_enclaves_lock);
	do {
		next = NULL;
		list_for_each_entry(enclave, &nsgx_enclaves, link) {
			if (enclave->id > after && (!next || enclave->id < next->id) &&
			    nsgx_is(enclave, NSGX_CREATED) &&
			    (of_all_users || uid_eq(enclave->owner.uid, current_euid())))
				next = enclave;
		}
		if (next)
			after = next->id;
	} while (next && !kref_get_unless_zero(&next->ref));
	spin_unlock(&nsgx_enclaves_lock);
	return next;
}
