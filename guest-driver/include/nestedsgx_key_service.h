/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * What a key service adds to nestedsgx_migration.h: its share of a session's
 * key, and the sessions that back up, restore, escrow and recover. All of these
 * need CAP_SYS_ADMIN. abi/src/protocol/key_service.rs gives the order of the
 * steps and the messages.
 */
#ifndef NESTEDSGX_KEY_SERVICE_H
#define NESTEDSGX_KEY_SERVICE_H

#include "nestedsgx_migration.h"

/* On a device. It waits for the AMD-SP as a quote does. */
#define NESTEDSGX_IOC_ENROLMENT \
	_IOR(NESTEDSGX_MAGIC, 0xC7, struct nestedsgx_enrolment)
/* On a device. Like OPEN_SOURCE, for the role in @value. */
#define NESTEDSGX_IOC_OPEN_SESSION	NESTEDSGX_STEP_(0xC8)

/* On a session. Writes an AttestedRequest. */
#define NESTEDSGX_IOC_REQUEST_SHARE	NESTEDSGX_STEP_(0xC9)
/* Reads a WrappedShare. */
#define NESTEDSGX_IOC_UNLOCK		NESTEDSGX_STEP_(0xCA)
/* Writes an ArchiveKey. */
#define NESTEDSGX_IOC_ARCHIVE_KEY	NESTEDSGX_STEP_(0xCB)

/* A restore's START takes any Token. */
#define NESTEDSGX_ROLE_SOURCE		1
#define NESTEDSGX_ROLE_DESTINATION	2
#define NESTEDSGX_ROLE_BACKUP		3
#define NESTEDSGX_ROLE_RESTORE		4
#define NESTEDSGX_ROLE_ESCROW		5
#define NESTEDSGX_ROLE_RECOVER		6

#define NESTEDSGX_SHARE_REQUEST_BYTES	1752
#define NESTEDSGX_GRANT_BYTES		304
#define NESTEDSGX_ARCHIVE_KEY_BYTES	32

/* An AttestedEnrolment. */
struct nestedsgx_enrolment {
	__u8 keys[208];
	__u8 report[NESTEDSGX_SNP_REPORT_BYTES];
};

#endif /* NESTEDSGX_KEY_SERVICE_H */
