/* SPDX-License-Identifier: GPL-2.0 OR MIT */
#ifndef NSGX_KEYS_H
#define NSGX_KEYS_H

#include "include/nestedsgx_keys.h"

long nsgx_ioctl_keys(unsigned int command, void __user *argument);

#endif /* NSGX_KEYS_H */
