// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Quotes, the owner's policy, the fleet and the enrolment. The monitor judges what this carries. */

#include <linux/capability.h>
#include <linux/delay.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "ioctls/ioctls.h"

#define HOST_TIMEOUT (60 * HZ)
#define FIRST_PAUSE_MS 10U
#define LONGEST_PAUSE_MS 1000U

union payload {
	struct nestedsgx_quoting_target target;
	struct nestedsgx_quote quote;
	struct nestedsgx_policy policy;
	struct nestedsgx_cpusvn cpusvn;
	struct nestedsgx_fleet fleet;
	struct nestedsgx_enrolment enrolment;
};

static int policy_errno(u64 refusal)
{
	switch (refusal) {
	case NSGX_POLICY_BAD_SIGNATURE:
		return -EKEYREJECTED;
	case NSGX_POLICY_OTHER_OWNER:
		return -EACCES;
	case NSGX_POLICY_SUPERSEDED:
		return -ESTALE;
	default:
		return -ENOEXEC;
	}
}

static int key_errno(u32 status)
{
	if (status == NSGX_REFUSAL_MIGRATING)
		return -EBUSY;

	switch (nsgx_sgx_error(status)) {
	case NSGX_SGX_MAC_COMPARE_FAIL:
		return -EBADMSG;
	case NSGX_SGX_INVALID_KEYNAME:
		return -ENOKEY;
	default:
		return nsgx_errno(status);
	}
}

/* The monitor cannot sleep, so the wait for a throttling host is ours. */
static int call_with_retry(u32 call, struct nsgx_args *args, u32 *status)
{
	unsigned long deadline = jiffies + HOST_TIMEOUT;
	const struct nsgx_args request = *args;

	for (unsigned int pause = FIRST_PAUSE_MS;; pause = min(2 * pause, LONGEST_PAUSE_MS)) {
		*args = request;
		*status = nsgx_call(call, args);
		if (*status != NSGX_STATUS_UNAVAILABLE)
			return 0;
		if (time_after(jiffies, deadline))
			return -ETIMEDOUT;
		msleep_interruptible(pause);
		if (signal_pending(current))
			return -ERESTARTSYS;
	}
}

static int key_call(u32 call, struct nsgx_args args, u32 *size)
{
	u32 status;
	int err = call_with_retry(call, &args, &status);

	if (err)
		return err;
	if (call == NSGX_CALL_LOAD_POLICY && status == NSGX_STATUS_INVALID_REQUEST)
		return policy_errno(args.rcx);
	if (size)
		*size = args.rcx;
	return key_errno(status);
}

static int quote(struct nestedsgx_quote *quote)
{
	struct nsgx_args args = { __pa(quote->quote), sizeof(quote->quote), __pa(quote->report) };

	if (quote->reserved)
		return -EINVAL;
	memset(quote->quote, 0, sizeof(quote->quote));
	return key_call(NSGX_CALL_QUOTE, args, &quote->size);
}

static int load_policy(struct nestedsgx_policy *policy)
{
	struct nsgx_args args = { __pa(policy->policy), policy->size };

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (policy->reserved || policy->size > sizeof(policy->policy))
		return -EINVAL;
	return key_call(NSGX_CALL_LOAD_POLICY, args, NULL);
}

static int read_policy(struct nestedsgx_policy *policy)
{
	struct nsgx_args args = { __pa(policy->policy), sizeof(policy->policy) };

	return key_call(NSGX_CALL_READ_POLICY, args, &policy->size);
}

static int fleet(struct nestedsgx_fleet *request)
{
	void __user *address = u64_to_user_ptr(request->address);
	u8 *buffer __free(kfree) = NULL;
	struct nsgx_args args;
	int err;

	if (request->reserved || request->size > NESTEDSGX_RECORD_BYTES ||
	    request->call < NESTEDSGX_FLEET_INFO || request->call > NESTEDSGX_FLEET_IMPORT_KEYRING)
		return -EINVAL;
	if (request->call != NESTEDSGX_FLEET_INFO && !capable(CAP_SYS_ADMIN))
		return -EPERM;
	buffer = kzalloc(NESTEDSGX_RECORD_BYTES, GFP_KERNEL | __GFP_RETRY_MAYFAIL);
	if (!buffer)
		return -ENOMEM;
	if (copy_from_user(buffer, address, request->size))
		return -EFAULT;
	args = (struct nsgx_args){ __pa(buffer), request->size };
	err = call_with_retry(request->call, &args, &request->status);
	if (err || request->status)
		return err ?: -EREMOTEIO;
	request->size = args.rcx;
	return copy_to_user(address, buffer, request->size) ? -EFAULT : 0;
}

static int serve(unsigned int command, union payload *payload)
{
	struct nsgx_args output = { __pa(payload) };

	switch (command) {
	case NESTEDSGX_IOC_QUOTING_TARGET:
		return key_call(NSGX_CALL_QUOTING_TARGET, output, NULL);
	case NESTEDSGX_IOC_QUOTE:
		return quote(&payload->quote);
	case NESTEDSGX_IOC_LOAD_POLICY:
		return load_policy(&payload->policy);
	case NESTEDSGX_IOC_READ_POLICY:
		return read_policy(&payload->policy);
	case NESTEDSGX_IOC_CPUSVN:
		return key_call(NSGX_CALL_CPUSVN, output, NULL);
	case NESTEDSGX_IOC_FLEET:
		return fleet(&payload->fleet);
	case NESTEDSGX_IOC_ENROLMENT:
		if (!capable(CAP_SYS_ADMIN))
			return -EPERM;
		return key_call(NSGX_CALL_ENROLMENT, output, NULL);
	default:
		return -ENOTTY;
	}
}

long nsgx_ioctl_keys(unsigned int command, void __user *argument)
{
	union payload *payload __free(kfree) = kzalloc(sizeof(*payload), GFP_KERNEL);
	size_t size = min_t(size_t, _IOC_SIZE(command), sizeof(*payload));
	int err;

	if (!payload)
		return -ENOMEM;
	if (command & IOC_IN && copy_from_user(payload, argument, size))
		return -EFAULT;
	err = serve(command, payload);
	if ((!err || err == -EREMOTEIO) && command & IOC_OUT &&
	    copy_to_user(argument, payload, size))
		return -EFAULT;
	return err;
}
