/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * Quotes and the owner's policy. These ioctls need no enclave on the descriptor.
 *
 * Those that need the AMD-SP wait while the host throttles it. They fail with
 * ETIMEDOUT after a minute, and with ENOKEY if the host has disabled the VCEK.
 */
#ifndef NESTEDSGX_KEYS_H
#define NESTEDSGX_KEYS_H

#include "nestedsgx.h"

#define NESTEDSGX_IOC_QUOTING_TARGET \
	_IOR(NESTEDSGX_MAGIC, 0xC0, struct nestedsgx_quoting_target)
/*
 * EBADMSG: no enclave in this VM made the report for the quoting target.
 * ERANGE: the VM was launched with a CPUSVN beyond the platform's.
 */
#define NESTEDSGX_IOC_QUOTE \
	_IOWR(NESTEDSGX_MAGIC, 0xC1, struct nestedsgx_quote)
/*
 * EPERM: it needs CAP_SYS_ADMIN.
 * ENOEXEC: the policy is malformed, too large, or from a later release.
 * EKEYREJECTED: its signature is wrong.
 * EACCES: HOST_DATA does not name its signer.
 * ESTALE: another policy, whose number is no lower, is in force.
 * EBUSY: a migration or a backup is under way.
 */
#define NESTEDSGX_IOC_LOAD_POLICY \
	_IOW(NESTEDSGX_MAGIC, 0xC2, struct nestedsgx_policy)
/* The size is 0 if no policy is in force. */
#define NESTEDSGX_IOC_READ_POLICY \
	_IOR(NESTEDSGX_MAGIC, 0xC3, struct nestedsgx_policy)
#define NESTEDSGX_IOC_CPUSVN \
	_IOR(NESTEDSGX_MAGIC, 0xC4, struct nestedsgx_cpusvn)
/*
 * The seal keys that migrations have brought, wrapped for this machine. Both
 * need CAP_SYS_ADMIN. Loading fails with:
 * EKEYREJECTED: the keyring is altered, or is of another chip, firmware or owner.
 * ERANGE: it was stored under a later CPUSVN.
 * EPROTO: it is from a later release.
 */
#define NESTEDSGX_IOC_STORE_KEYRING \
	_IOWR(NESTEDSGX_MAGIC, 0xC5, struct nestedsgx_keyring)
#define NESTEDSGX_IOC_LOAD_KEYRING \
	_IOW(NESTEDSGX_MAGIC, 0xC6, struct nestedsgx_keyring)

#define NESTEDSGX_KEYRING_BYTES 0x20000

struct nestedsgx_keyring {
	__u64 address;
	/* To store, give room for NESTEDSGX_KEYRING_BYTES. The size then comes back here. */
	__u64 size;
};

/* The TARGETINFO for which an enclave makes the report that it wants quoted. */
struct nestedsgx_quoting_target {
	__u8 target_info[512];
};

struct nestedsgx_quote {
	/* In: SGX's REPORT. */
	__u8 report[432];
	/* Out: how much of @quote is used. The rest is zero. */
	__u32 size;
	__u32 reserved;
	__u8 quote[8192];
};

struct nestedsgx_policy {
	__u32 size;
	__u32 reserved;
	__u8 policy[4088];
};

struct nestedsgx_cpusvn {
	/* What the operator gave at launch, and the most that this machine allows. */
	__u8 in_force[16];
	__u8 latest[16];
};

#endif /* NESTEDSGX_KEYS_H */
