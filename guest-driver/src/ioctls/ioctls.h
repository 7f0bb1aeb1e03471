/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The ioctls that build, change and describe enclaves, and those for keys. */
#ifndef NSGX_IOCTLS_H
#define NSGX_IOCTLS_H

#include "enclave/enclave.h"

/* build.c */
long nsgx_ioctl_create(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_add_pages(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_init(struct nsgx_enclave *enclave, void __user *argument);

/* modify.c */
long nsgx_ioctl_restrict_permissions(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_modify_types(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_remove_pages(struct nsgx_enclave *enclave, void __user *argument);

/* info.c */
long nsgx_ioctl_machine_info(void __user *argument);
long nsgx_ioctl_enclave_info(struct nsgx_enclave *enclave, void __user *argument);
long nsgx_ioctl_next_enclave(void __user *argument);

/* keys.c */
long nsgx_ioctl_keys(unsigned int command, void __user *argument);

#endif /* NSGX_IOCTLS_H */
