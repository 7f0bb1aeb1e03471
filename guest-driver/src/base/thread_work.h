/* SPDX-License-Identifier: GPL-2.0 OR MIT */
#ifndef NSGX_THREAD_WORK_H
#define NSGX_THREAD_WORK_H

#include <linux/types.h>

struct task_struct;

int nsgx_thread_work_add(struct task_struct *thread, struct callback_head *work,
			 void (*function)(struct callback_head *));
void nsgx_thread_work_notify(struct task_struct *thread);

#endif /* NSGX_THREAD_WORK_H */
