/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The device nodes. */
#ifndef NSGX_DEVICE_H
#define NSGX_DEVICE_H

int nsgx_devices_init(void);
void nsgx_devices_exit(void);

#endif /* NSGX_DEVICE_H */
