/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The interface of raw_calls.c. Mapping the device gives its arena. */
#ifndef RAW_CALLS_H
#define RAW_CALLS_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Physically contiguous, and aligned to its size. Each opening of the device has its own. */
#define RAW_ARENA_BYTES (4ul << 20)

struct raw_facts {
	__u64 arena;
	/* The caller's top-level page table. */
	__u64 space;
	__u64 c_bit, vmpl, sev_features;
	__u64 last_cpu, last_apic_id;
};

struct raw_call {
	__u64 rax, rcx, rdx, r8, r9;
};

#define RAW_FACTS _IOR('r', 0, struct raw_facts)
#define RAW_CALL _IOWR('r', 1, struct raw_call)
/* With interrupts off, increments the word at this offset of the arena until the next one is set. */
#define RAW_COUNT _IO('r', 2)

#endif
