// SPDX-License-Identifier: GPL-2.0 OR MIT
/* A migration session as a file. Its messages pass between the agent and the monitor unread. */

#include <linux/anon_inodes.h>
#include <linux/capability.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/shmem_fs.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "migration/migration.h"
#include "process/mapping.h"

struct session {
	u64 id;
	/* Adopted enclaves are files of this device. */
	struct path device;
	struct mutex lock;
	unsigned int count;
	/* The members were offered, not adopted. */
	bool has_offered;
	struct file *members[NSGX_MAX_ENCLAVES];
};

/* A step's call, and the sizes of what it reads and writes. */
struct format {
	unsigned int command;
	u32 call;
	u32 input;
	u32 output;
	/* How many more bytes it may read. R8 then says how many there are. */
	u32 most_extra;
};

static const struct format opening = { 0, NSGX_MIGRATE_OPEN, 0, NESTEDSGX_HELLO_BYTES };

static const struct format formats[] = {
	{ NESTEDSGX_IOC_ATTEST, NSGX_MIGRATE_ATTEST,
	  NESTEDSGX_HELLO_BYTES, NESTEDSGX_SNP_REPORT_BYTES },
	{ NESTEDSGX_IOC_VERIFY, NSGX_MIGRATE_VERIFY, NESTEDSGX_SNP_REPORT_BYTES, 0,
	  NSGX_MAX_CERTIFICATES },
	{ NESTEDSGX_IOC_REQUEST_SHARE, NSGX_MIGRATE_REQUEST_SHARE, 0, NESTEDSGX_SHARE_REQUEST_BYTES },
	{ NESTEDSGX_IOC_UNLOCK, NSGX_MIGRATE_UNLOCK, NESTEDSGX_GRANT_BYTES, 0 },
	{ NESTEDSGX_IOC_ARCHIVE_KEY, NSGX_MIGRATE_ARCHIVE_KEY, 0, NESTEDSGX_ARCHIVE_KEY_BYTES },
	{ NESTEDSGX_IOC_OFFER, NSGX_MIGRATE_OFFER, 0, NESTEDSGX_MANIFEST_BYTES },
	{ NESTEDSGX_IOC_ADOPT, NSGX_MIGRATE_ADOPT, NESTEDSGX_MANIFEST_BYTES, 0 },
	{ NESTEDSGX_IOC_GIVE_ROOTS, NSGX_MIGRATE_GIVE_ROOTS, 0, NESTEDSGX_RECORD_BYTES },
	{ NESTEDSGX_IOC_TAKE_ROOTS, NSGX_MIGRATE_TAKE_ROOTS, 0, NESTEDSGX_RECORD_BYTES,
	  NESTEDSGX_RECORD_BYTES },
	{ NESTEDSGX_IOC_FREEZE, NSGX_MIGRATE_FREEZE, 0, NESTEDSGX_FROZEN_BYTES },
	{ NESTEDSGX_IOC_PREPARE, NSGX_MIGRATE_PREPARE, NESTEDSGX_FROZEN_BYTES, 0 },
	{ NESTEDSGX_IOC_READY, NSGX_MIGRATE_READY, 0, NESTEDSGX_TOKEN_BYTES },
	{ NESTEDSGX_IOC_COMMIT, NSGX_MIGRATE_COMMIT, NESTEDSGX_TOKEN_BYTES, NESTEDSGX_TOKEN_BYTES },
	{ NESTEDSGX_IOC_START, NSGX_MIGRATE_START, NESTEDSGX_TOKEN_BYTES, 0 },
	{ NESTEDSGX_IOC_STATE, NSGX_MIGRATE_STATE, 0, 0 },
	{ NESTEDSGX_IOC_MEMBER, 0, 0, 0 },
};

/* Whether the step's output replaces its input, and has the size that the monitor returns. */
static bool is_in_place(const struct format *format)
{
	return format->output == NESTEDSGX_RECORD_BYTES;
}

/* A step under way. @buffer holds its output, and then its input. */
struct step {
	const struct format *format;
	struct nestedsgx_step request;
	struct nsgx_args args;
	u8 *buffer;
};

static int begin_step(struct step *step, u64 rcx, void __user *argument)
{
	const struct format *format = step->format;
	struct nestedsgx_step *request = &step->request;
	u64 most_extra = format->most_extra;
	u8 *input;

	if (copy_from_user(request, argument, sizeof(*request)))
		return -EFAULT;
	if (request->reserved || request->output_bytes < format->output ||
	    request->input_bytes < format->input ||
	    request->input_bytes - format->input > most_extra)
		return -EINVAL;
	step->buffer = kzalloc(format->output + (is_in_place(format) ? 0 : request->input_bytes) + 1,
			       GFP_KERNEL | __GFP_RETRY_MAYFAIL);
	if (!step->buffer)
		return -ENOMEM;
	input = step->buffer + (is_in_place(format) ? 0 : format->output);
	if (copy_from_user(input, u64_to_user_ptr(request->input), request->input_bytes))
		return -EFAULT;

	request->status = 0;
	step->args = (struct nsgx_args){
		.rcx = rcx,
		.rdx = __pa(input),
		.r8 = most_extra ? request->input_bytes - format->input : __pa(step->buffer),
		.r9 = request->value,
	};
	return 0;
}

static int call(struct step *step)
{
	return nsgx_refusal(nsgx_call(step->format->call, &step->args), &step->request.status);
}

/* Passes on @err, with the step's status and its output if it has any. */
static int report(struct step *step, int err, void __user *argument)
{
	struct nestedsgx_step *request = &step->request;

	request->output_bytes = err ? 0 : step->format->output;
	if (!err && is_in_place(step->format))
		request->output_bytes = step->args.rcx;
	if (copy_to_user(u64_to_user_ptr(request->output), step->buffer, request->output_bytes) ||
	    copy_to_user(argument, request, sizeof(*request)))
		return -EFAULT;
	return err;
}

static struct file *member_with(struct session *session, u64 id)
{
	for (unsigned int i = 0; i < session->count; i++) {
		struct nsgx_enclave *enclave = session->members[i]->private_data;

		if (enclave->id == id)
			return session->members[i];
	}
	return NULL;
}

/* The monitor refuses more enclaves than we have room for. */
static int offer(struct session *session, struct step *step)
{
	struct file *file __free(fput) = step->request.value > INT_MAX ? NULL :
					 fget(step->request.value);
	struct nsgx_enclave *enclave = nsgx_enclave_of_file(file);
	int err;

	if (!enclave || !nsgx_is(enclave, NSGX_INITIALIZED))
		return -EINVAL;
	if (!nsgx_has_arrived(enclave))
		return nsgx_refusal(NSGX_REFUSAL_MIGRATING, &step->request.status);
	step->args.rdx = enclave->id;
	err = call(step);
	if (err || member_with(session, enclave->id))
		return err;
	session->members[session->count++] = get_file(file);
	session->has_offered = true;
	nsgx_stand_in_allow(enclave);
	return 0;
}

/*
 * The monitor adopts a manifest only once, so whatever could fail is done
 * first. The backing file is sparse, and needs no exact size.
 */
static int adopt(struct session *session, struct step *step, struct file **member)
{
	struct nsgx_enclave_info *info __free(kfree) = kzalloc(sizeof(*info), GFP_KERNEL);
	struct file *file __free(fput) = dentry_open(&session->device, O_RDWR | O_LARGEFILE,
						     current_cred());
	struct file *backing __free(fput) = shmem_file_setup("nestedsgx", MAX_LFS_FILESIZE,
							     VM_NORESERVE);
	struct nsgx_enclave *enclave;
	int err;

	if (!info || IS_ERR(file) || IS_ERR(backing))
		return PTR_ERR_OR_ZERO(file) ?: -ENOMEM;
	enclave = file->private_data;
	err = nsgx_arrival_attach(enclave) ?: nsgx_enclave_own(enclave) ?: call(step);
	if (err)
		return err;
	*member = member_with(session, step->args.rcx);
	if (*member)
		return 0;
	err = nsgx_errno(nsgx_call(NSGX_CALL_ENCLAVE_INFO,
				   &(struct nsgx_args){ step->args.rcx, __pa(info) }));
	if (err)
		return err;

	enclave->id = step->args.rcx;
	enclave->base = info->base;
	enclave->size = info->size;
	enclave->attributes = info->attributes.flags;
	enclave->xfrm = info->attributes.xfrm;
	enclave->backing = get_file(backing);
	enclave->arrival->unlearned_groups = DIV_ROUND_UP(PHYS_PFN(info->size), NSGX_GROUP);
	enclave->flags = BIT(NSGX_INITIALIZED) | BIT(NSGX_UNCLAIMED);
	nsgx_enclave_publish(enclave);
	*member = get_file(file);
	session->members[session->count++] = file;
	return 0;
}

static int freeze(struct session *session, struct step *step)
{
	for (;;) {
		int err = call(step);

		if (nsgx_sgx_error(step->request.status) != NSGX_SGX_ENCLAVE_ACT)
			return err;
		if (fatal_signal_pending(current))
			return -EINTR;
		step->args.rcx = session->id;
		cond_resched();
	}
}

/* Some steps leave in @member the enclave that the caller gets a descriptor for. */
static int take_step(struct session *session, struct step *step, struct file **member)
{
	guard(mutex)(&session->lock);

	switch (step->format->command) {
	case NESTEDSGX_IOC_OFFER:
		return offer(session, step);
	case NESTEDSGX_IOC_ADOPT:
		return adopt(session, step, member);
	case NESTEDSGX_IOC_FREEZE:
		return freeze(session, step);
	case NESTEDSGX_IOC_MEMBER:
		if (step->request.value >= session->count)
			return -ENOENT;
		*member = session->members[step->request.value];
		return 0;
	default:
		return call(step);
	}
}

static long session_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	struct session *session = file->private_data;
	void __user *argument = (void __user *)address;
	struct file *member = NULL;
	struct step step = {};
	int err;

	if (command == NESTEDSGX_IOC_KEEP)
		return capable(CAP_SYS_ADMIN) ? nsgx_ioctl_kept(file, command, argument) : -EPERM;

	for (int i = 0; i < ARRAY_SIZE(formats); i++) {
		if (formats[i].command == command)
			step.format = &formats[i];
	}
	if (!step.format)
		return -ENOTTY;
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	err = begin_step(&step, session->id, argument) ?:
	      report(&step, take_step(session, &step, &member), argument);
	kfree_sensitive(step.buffer);
	if (err)
		return err;
	if (member)
		return nsgx_install_file(get_file(member));
	return command == NESTEDSGX_IOC_STATE ? step.args.rcx : 0;
}

static int session_release(struct inode *inode, struct file *file)
{
	struct session *session = file->private_data;

	if (session->id)
		nsgx_call(NSGX_MIGRATE_CLOSE, &(struct nsgx_args){ session->id });
	for (unsigned int i = 0; i < session->count; i++) {
		if (session->has_offered)
			nsgx_stand_in_end(session->members[i]->private_data);
		fput(session->members[i]);
	}
	path_put(&session->device);
	kfree(session);
	return 0;
}

static const struct file_operations session_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = session_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.release = session_release,
};

/* With a @role of 0, the request's value gives it. */
long nsgx_ioctl_open_session(struct file *device, u32 role, void __user *argument)
{
	struct session *session = kzalloc(sizeof(*session), GFP_KERNEL);
	struct step step = { &opening };
	struct file *file;
	int err;

	if (!session)
		return -ENOMEM;
	file = anon_inode_getfile("[nestedsgx-session]", &session_operations, session, O_RDWR);
	if (IS_ERR(file)) {
		kfree(session);
		return PTR_ERR(file);
	}
	mutex_init(&session->lock);
	session->device = device->f_path;
	path_get(&session->device);

	err = begin_step(&step, 0, argument);
	if (!err) {
		step.args.rcx = role ?: step.request.value;
		err = call(&step);
		session->id = err ? 0 : step.args.rcx;
		err = report(&step, err, argument);
	}
	kfree(step.buffer);
	if (err) {
		fput(file);
		return err;
	}
	return nsgx_install_file(file);
}
