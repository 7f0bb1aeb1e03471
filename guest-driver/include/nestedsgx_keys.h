/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * Quotes, the owner's policy and the fleet. These ioctls need no enclave on the descriptor.
 *
 * Those that need the AMD-SP wait while the host throttles it. They fail with
 * ETIMEDOUT after a minute, and with ENOKEY if the host has disabled the VCEK.
 */
#ifndef NESTEDSGX_KEYS_H
#define NESTEDSGX_KEYS_H

#include "nestedsgx.h"

#define NESTEDSGX_IOC_QUOTING_TARGET \
	_IOR(NESTEDSGX_MAGIC, 0xC0, struct nestedsgx_quoting_target)
/* EBADMSG: no enclave in this VM made the report for the quoting target. */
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
/* ENOKEY: no fleet record is in force. */
#define NESTEDSGX_IOC_CPUSVN \
	_IOR(NESTEDSGX_MAGIC, 0xC4, struct nestedsgx_cpusvn)
/*
 * A call on the fleet: abi/src/protocol/fleet.rs describes each. All but INFO
 * need CAP_SYS_ADMIN. Where the monitor refuses, it fails with EREMOTEIO and
 * @status says why.
 */
#define NESTEDSGX_IOC_FLEET \
	_IOWR(NESTEDSGX_MAGIC, 0xCC, struct nestedsgx_fleet)

#define NESTEDSGX_FLEET_INFO		0x110
#define NESTEDSGX_FLEET_IMPORT_KEYRING	0x114
#define NESTEDSGX_RECORD_BYTES		0x28000

struct nestedsgx_fleet {
	/* Room for NESTEDSGX_RECORD_BYTES. The output replaces the input. */
	__u64 address;
	/* Of the input, and then of the output. */
	__u32 size;
	/* From NESTEDSGX_FLEET_INFO to NESTEDSGX_FLEET_IMPORT_KEYRING. */
	__u32 call;
	__u32 status;
	__u32 reserved;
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
	/* The current root's, and the most that this machine allows. */
	__u8 in_force[16];
	__u8 latest[16];
};

#endif /* NESTEDSGX_KEYS_H */
