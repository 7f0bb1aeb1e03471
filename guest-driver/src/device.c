// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The device nodes, and the way from each ioctl to its code. */

#include <linux/file.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/uaccess.h>
#include <uapi/asm/sgx.h>

#include "device.h"
#include "entry/entry.h"
#include "ioctls/ioctls.h"
#include "migration/migration.h"
#include "pager/pager.h"

/* It does nothing. Being able to open it is the privilege. */
static const struct file_operations provision_operations = {
	.owner = THIS_MODULE,
};

static long provision(struct nsgx_enclave *enclave, void __user *argument)
{
	struct sgx_enclave_provision request;
	struct file *file;
	bool genuine;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	file = fget(request.fd);
	if (!file)
		return -EINVAL;
	genuine = file->f_op == &provision_operations;
	fput(file);
	if (!genuine)
		return -EINVAL;

	enclave->may_provision = true;
	return 0;
}

static long linux_ioctl(struct nsgx_enclave *enclave, unsigned int command, void __user *argument)
{
	switch (command) {
	case SGX_IOC_ENCLAVE_CREATE:
		return nsgx_ioctl_create(enclave, argument);
	case SGX_IOC_ENCLAVE_ADD_PAGES:
		return nsgx_ioctl_add_pages(enclave, argument);
	case SGX_IOC_ENCLAVE_INIT:
		return nsgx_ioctl_init(enclave, argument);
	case SGX_IOC_ENCLAVE_PROVISION:
		return provision(enclave, argument);
	case SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS:
		return nsgx_ioctl_restrict_permissions(enclave, argument);
	case SGX_IOC_ENCLAVE_MODIFY_TYPES:
		return nsgx_ioctl_modify_types(enclave, argument);
	case SGX_IOC_ENCLAVE_REMOVE_PAGES:
		return nsgx_ioctl_remove_pages(enclave, argument);
	default:
		return -ENOTTY;
	}
}

static long enclave_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	struct nsgx_enclave *enclave = file->private_data;
	void __user *argument = (void __user *)address;
	long result;

	switch (command) {
	case NESTEDSGX_IOC_MACHINE_INFO:
		return nsgx_ioctl_machine_info(argument);
	case NESTEDSGX_IOC_ENCLAVE_INFO:
		return nsgx_ioctl_enclave_info(enclave, argument);
	case NESTEDSGX_IOC_NEXT_ENCLAVE:
		return nsgx_ioctl_next_enclave(argument);
	case NESTEDSGX_IOC_ENTER:
		return nsgx_ioctl_enter(argument);
	case NESTEDSGX_IOC_QUOTING_TARGET:
	case NESTEDSGX_IOC_QUOTE:
	case NESTEDSGX_IOC_LOAD_POLICY:
	case NESTEDSGX_IOC_READ_POLICY:
	case NESTEDSGX_IOC_CPUSVN:
	case NESTEDSGX_IOC_FLEET:
	case NESTEDSGX_IOC_ENROLMENT:
		return nsgx_ioctl_keys(command, argument);
	case NESTEDSGX_IOC_OPEN_SOURCE:
	case NESTEDSGX_IOC_OPEN_DESTINATION:
	case NESTEDSGX_IOC_OPEN_SESSION:
	case NESTEDSGX_IOC_OPEN_MAPPED:
	case NESTEDSGX_IOC_OPEN_KEPT:
	case NESTEDSGX_IOC_RELEASE_KEPT:
	case NESTEDSGX_IOC_EXPORT:
	case NESTEDSGX_IOC_DESCRIBE:
	case NESTEDSGX_IOC_CHANGES:
	case NESTEDSGX_IOC_IMPORT:
	case NESTEDSGX_IOC_LEARN:
	case NESTEDSGX_IOC_DEMANDS:
	case NESTEDSGX_IOC_PREFETCH:
		return nsgx_ioctl_migration(file, command, argument);
	case NESTEDSGX_IOC_OPEN_PAGER:
		return nsgx_ioctl_open_pager(argument);
	case NESTEDSGX_IOC_SAMPLE_USE:
		return nsgx_ioctl_sample_use(enclave, argument);
	}

	/* Linux runs one of its own at a time, and refuses a second. */
	if (test_and_set_bit_lock(NSGX_IN_IOCTL, &enclave->flags))
		return -EBUSY;
	result = linux_ioctl(enclave, command, argument);
	clear_bit_unlock(NSGX_IN_IOCTL, &enclave->flags);
	return result;
}

static int enclave_open(struct inode *inode, struct file *file)
{
	struct nsgx_enclave *enclave = nsgx_enclave_alloc(inode);

	if (!enclave)
		return -ENOMEM;
	file->private_data = enclave;
	file->f_mapping = &enclave->mapping;
	return 0;
}

static int enclave_release(struct inode *inode, struct file *file)
{
	file->f_mapping = inode->i_mapping;
	nsgx_enclave_put(file->private_data);
	return 0;
}

static const struct file_operations enclave_operations = {
	.owner = THIS_MODULE,
	.open = enclave_open,
	.release = enclave_release,
	.unlocked_ioctl = enclave_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = nsgx_mmap,
	.get_unmapped_area = nsgx_get_unmapped_area,
	.poll = nsgx_poll,
};

static struct miscdevice devices[] = {
	{ .minor = MISC_DYNAMIC_MINOR, .name = "sgx_enclave", .fops = &enclave_operations },
	{ .minor = MISC_DYNAMIC_MINOR, .name = "sgx_provision", .fops = &provision_operations },
	{ .minor = MISC_DYNAMIC_MINOR, .name = "NestedSGX", .fops = &enclave_operations },
};

static void remove_devices(int count)
{
	while (count--)
		misc_deregister(&devices[count]);
}

int __init nsgx_devices_init(void)
{
	for (int i = 0; i < ARRAY_SIZE(devices); i++) {
		int err = misc_register(&devices[i]);

		if (err) {
			pr_err("cannot create /dev/%s: %pe\n", devices[i].name, ERR_PTR(err));
			remove_devices(i);
			return err;
		}
	}
	return 0;
}

void nsgx_devices_exit(void)
{
	remove_devices(ARRAY_SIZE(devices));
}
