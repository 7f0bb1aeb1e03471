/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The calls to the monitor. abi/src/protocol defines and explains them, and a
 * test holds this file to it.
 */
#ifndef NSGX_PROTOCOL_H
#define NSGX_PROTOCOL_H

#include "include/nestedsgx.h"
#include "include/nestedsgx_key_service.h"
#include "include/nestedsgx_migration.h"
#include "include/nestedsgx_pager.h"

#define NSGX_PROTOCOL			0x80534758
#define NSGX_VERSION			4
#define NSGX_SPACE_FIVE_LEVEL		1
#define NSGX_MAX_BATCH			1024
#define NSGX_XSAVE_BYTES		3584
#define NSGX_TICK_NANOSECONDS		2000000
#define NSGX_MOST_SPARE_TICKS		4

#define NSGX_CALL_MACHINE_INFO		0
#define NSGX_CALL_ENCLAVE_INFO		1
#define NSGX_CALL_ECREATE		2
#define NSGX_CALL_EADD			3
#define NSGX_CALL_EINIT			4
#define NSGX_CALL_EREMOVE		5
#define NSGX_CALL_DESTROY		6
#define NSGX_CALL_ENTER			7
#define NSGX_CALL_GRANT			8
#define NSGX_CALL_WITHDRAW		9
#define NSGX_CALL_RELEASE		10
#define NSGX_CALL_EAUG			11
#define NSGX_CALL_EMODPR		12
#define NSGX_CALL_EMODT			13
#define NSGX_CALL_EWB			14
#define NSGX_CALL_ELDU			15
#define NSGX_CALL_EDBGRD		16
#define NSGX_CALL_EDBGWR		17
#define NSGX_CALL_SERVE			18
#define NSGX_CALL_SAMPLE_USE		20
#define NSGX_CALL_QUOTING_TARGET	0x100
#define NSGX_CALL_QUOTE			0x101
#define NSGX_CALL_LOAD_POLICY		0x102
#define NSGX_CALL_READ_POLICY		0x103
#define NSGX_CALL_CPUSVN		0x104
#define NSGX_CALL_ENROLMENT		0x107

#define NSGX_POLICY_BAD_SIGNATURE	2
#define NSGX_POLICY_OTHER_OWNER		3
#define NSGX_POLICY_SUPERSEDED		4

#define NSGX_SGX_MAC_COMPARE_FAIL	9
#define NSGX_SGX_INVALID_KEYNAME	256

#define NSGX_WITHDRAW_PROCESS_PAGES	0
#define NSGX_WITHDRAW_GRANTS		1

#define NSGX_STATUS_SUCCESS		0
#define NSGX_STATUS_INCOMPLETE		0x80000000
#define NSGX_STATUS_INVALID_ADDRESS	0x80000003
#define NSGX_STATUS_INVALID_REQUEST	0x80000006
#define NSGX_STATUS_BUSY		0x80000007
#define NSGX_STATUS_SGX_ERROR		0x80001000
#define NSGX_STATUS_GENERAL_PROTECTION	0x80002000
#define NSGX_STATUS_WRONG_PAGE		0x80002001
#define NSGX_STATUS_NOT_RESIDENT	0x80002002
#define NSGX_STATUS_NO_EPC		0x80002003
#define NSGX_STATUS_NO_MEMORY		0x80002004
#define NSGX_STATUS_NO_ENCLAVE		0x80002005
#define NSGX_STATUS_UNAVAILABLE		0x80002007

#define NSGX_PAGE_FLAG_ONLY_TRIMMED	1
#define NSGX_PAGE_FLAG_ONLY_IDLE	1
#define NSGX_HAS_COPY			0x40
#define NSGX_WITH_PAGER			0x80
#define NSGX_SAMPLE_PAGES		4096

#define NSGX_MAILBOX_EMPTY		0
#define NSGX_MAILBOX_POSTED		1
#define NSGX_MAILBOX_TAKEN		2
#define NSGX_SERVE_CYCLES		8000000

#define NSGX_CAUSE_EEXIT		1
#define NSGX_CAUSE_INTERRUPT		2
#define NSGX_CAUSE_EXCEPTION		3
#define NSGX_CAUSE_FAULT		4

#define NSGX_NEED_NOTHING		0
#define NSGX_NEED_PROCESS_PAGE		1
#define NSGX_NEED_GRANT			2
#define NSGX_NEED_ENCLAVE_PAGE		3
#define NSGX_NEED_RETRY			4

#define NSGX_MIGRATE_OPEN		0x80
#define NSGX_MIGRATE_ATTEST		0x81
#define NSGX_MIGRATE_VERIFY		0x82
#define NSGX_MIGRATE_OFFER		0x83
#define NSGX_MIGRATE_ADOPT		0x84
#define NSGX_MIGRATE_EXPORT		0x85
#define NSGX_MIGRATE_FREEZE		0x86
#define NSGX_MIGRATE_PREPARE		0x87
#define NSGX_MIGRATE_READY		0x88
#define NSGX_MIGRATE_COMMIT		0x89
#define NSGX_MIGRATE_START		0x8a
#define NSGX_MIGRATE_DESCRIBE		0x8b
#define NSGX_MIGRATE_LEARN		0x8c
#define NSGX_MIGRATE_CLOSE		0x8d
#define NSGX_MIGRATE_STATE		0x8e
#define NSGX_MIGRATE_CHANGES		0x8f
#define NSGX_MIGRATE_GIVE_ROOTS		0x90
#define NSGX_MIGRATE_TAKE_ROOTS		0x91
#define NSGX_MIGRATE_REQUEST_SHARE		0x92
#define NSGX_MIGRATE_UNLOCK		0x93
#define NSGX_MIGRATE_ARCHIVE_KEY	0x94
#define NSGX_MIGRATE_AUTHENTICATE	0x95

#define NSGX_MAX_ENCLAVES		64
#define NSGX_MAX_CERTIFICATES		0x4000
#define NSGX_GROUP			512
#define NSGX_FORM_FINAL			2
#define NSGX_FORM_ZERO			4
#define NSGX_FORM_SUPPLIED		8
#define NSGX_FORM_MAY_BE_CLEAR		0x20
#define NSGX_FORM_KEPT			0x40
#define NSGX_FORM_VERSION_SHIFT		20
#define NSGX_REFUSAL_MIGRATING		0x80003006
#define NSGX_REFUSAL_FROZEN		0x80003007
#define NSGX_REFUSAL_UNLEARNED		0x80003008
#define NSGX_REFUSAL_NO_RECORD		0x80003200
#define NSGX_SGX_ENCLAVE_ACT		14

struct nsgx_attributes {
	__u64 flags;
	__u64 xfrm;
};

struct nsgx_machine_info {
	__u64 epc_pages;
	__u64 epc_free;
	__u64 table_pages;
	__u64 table_free;
	__u64 enclaves;
	__u64 max_enclaves;
	struct nsgx_attributes attributes;
	__u64 miscselect;
	__u64 max_enclave_size;
	__u64 reserved[22];
};

struct nsgx_enclave_counts {
	__u64 eenters;
	__u64 eresumes;
	__u64 eexits;
	__u64 interrupts;
	__u64 exceptions;
	__u64 page_faults;
	__u64 shadow_fills;
	__u64 evictions;
	__u64 posted;
};

struct nsgx_enclave_info {
	__u8 mrenclave[32];
	__u8 mrsigner[32];
	struct nsgx_attributes attributes;
	__u64 base;
	__u64 size;
	__u64 pages;
	__u64 resident;
	struct nsgx_enclave_counts counts;
	__u64 reserved[9];
};

struct nsgx_page_op {
	__u64 offset;
	__u64 address;
	__u64 flags;
	__u32 chunks;
	__u32 result;
	__u8 tag[16];
};

struct nsgx_grant {
	__u64 start;
	__u64 end;
	__u64 permissions;
};

struct nsgx_context {
	struct nestedsgx_registers registers;
	__u64 fs_base;
	__u64 gs_base;
	__u32 pkru;
	__u32 reserved;
};

struct nsgx_exit {
	__u32 cause;
	__u32 need;
	__u32 vector;
	__u32 error_code;
	__u64 address;
};

struct nsgx_thread {
	struct nsgx_context context;
	struct nsgx_exit exit;
	__u64 mailbox;
	__u64 spare_ticks;
	__u8 reserved[304];
	__u8 xsave[NSGX_XSAVE_BYTES];
};

struct nsgx_description {
	__u64 from;
	__u64 group;
	__u64 pages[NSGX_GROUP];
	__u8 mac[32];
};

#endif /* NSGX_PROTOCOL_H */
