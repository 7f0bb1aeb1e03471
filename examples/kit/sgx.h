/* SGX's structures and instructions, as in the Intel SDM, volume 3D. */
#ifndef KIT_SGX_H
#define KIT_SGX_H

#include <stddef.h>
#include <stdint.h>

#define SGX_PAGE 4096ul

enum sgx_leaf { EREPORT, EGETKEY, EENTER, ERESUME, EEXIT, EACCEPT, EMODPE, EACCEPTCOPY };

enum sgx_secinfo_flag {
	SGX_R = 1, SGX_W = 2, SGX_X = 4, SGX_PENDING = 8, SGX_MODIFIED = 16, SGX_PR = 32,
	SGX_TCS = 1 << 8, SGX_REG = 2 << 8, SGX_TRIM = 4 << 8,
};

enum sgx_attribute {
	SGX_INIT = 1, SGX_DEBUG = 2, SGX_MODE64BIT = 4, SGX_PROVISIONKEY = 16,
	SGX_EINITTOKEN_KEY = 32, SGX_KSS = 128, SGX_AEXNOTIFY = 1024,
};

enum sgx_key_name { KEY_EINITTOKEN, KEY_PROVISION, KEY_PROVISION_SEAL, KEY_REPORT, KEY_SEAL };

enum sgx_key_policy {
	POLICY_MRENCLAVE = 1, POLICY_MRSIGNER = 2, POLICY_NOISVPRODID = 4, POLICY_CONFIGID = 8,
	POLICY_ISVFAMILYID = 16, POLICY_ISVEXTPRODID = 32,
};

enum x86_vector {
	VECTOR_DE = 0, VECTOR_DB = 1, VECTOR_BP = 3, VECTOR_UD = 6, VECTOR_GP = 13, VECTOR_PF = 14,
	VECTOR_MF = 16, VECTOR_AC = 17, VECTOR_XM = 19,
};

enum x86_fault_bit {
	PF_PRESENT = 1, PF_WRITE = 2, PF_USER = 4, PF_FETCH = 16, PF_PKEY = 32, PF_SGX = 0x8000,
};

struct sgx_attributes {
	uint64_t flags, xfrm;
};

struct sgx_secinfo {
	_Alignas(64) uint64_t flags;
	uint64_t reserved[7];
};

struct sgx_secs {
	uint64_t size, base;
	uint32_t ssa_frame_size, miscselect;
	uint8_t reserved1[24];
	struct sgx_attributes attributes;
	uint8_t mrenclave[32], reserved2[32], mrsigner[32], reserved3[32], configid[64];
	uint16_t isvprodid, isvsvn, configsvn;
	uint8_t reserved4[3834];
};

struct sgx_sigstruct {
	uint8_t header[128], modulus[384];
	uint32_t exponent;
	uint8_t signature[384];
	uint32_t miscselect, miscmask;
	uint8_t reserved1[4], isvfamilyid[16];
	struct sgx_attributes attributes, attributemask;
	uint8_t enclavehash[32], reserved2[16], isvextprodid[16];
	uint16_t isvprodid, isvsvn;
	uint8_t reserved3[12], q1[384], q2[384];
};

struct sgx_tcs {
	uint64_t state, flags, ossa;
	uint32_t cssa, nssa;
	uint64_t oentry, aep, ofsbase, ogsbase;
	uint32_t fslimit, gslimit;
};

#define EXITINFO_VALID 0x80000000u

/* The end of an SSA frame: EXINFO, then GPRSGX. */
struct sgx_frame {
	uint64_t maddr;
	uint32_t errcd, reserved1;
	uint64_t rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15;
	uint64_t rflags, rip, ursp, urbp;
	uint32_t exitinfo;
	uint8_t reserved2[3], aexnotify;
	uint64_t fsbase, gsbase;
};

/* EREPORT wants a report and a target aligned to 512 bytes, and its data to 128. */
struct sgx_report {
	uint8_t cpusvn[16];
	uint32_t miscselect;
	uint8_t reserved1[12], isvextprodid[16];
	struct sgx_attributes attributes;
	uint8_t mrenclave[32], reserved2[32], mrsigner[32], reserved3[32], configid[64];
	uint16_t isvprodid, isvsvn, configsvn;
	uint8_t reserved4[42], isvfamilyid[16], reportdata[64], keyid[32], mac[16];
};

struct sgx_target_info {
	uint8_t measurement[32];
	struct sgx_attributes attributes;
	uint16_t reserved1, configsvn;
	uint32_t miscselect;
	uint8_t reserved2[8], configid[64], reserved3[384];
};

/* EGETKEY wants a request aligned to 512 bytes, and the key to 16. */
struct sgx_key_request {
	uint16_t keyname, keypolicy, isvsvn, reserved1;
	uint8_t cpusvn[16];
	struct sgx_attributes attributemask;
	uint8_t keyid[32];
	uint32_t miscmask;
	uint16_t configsvn;
	uint8_t reserved2[434];
};

_Static_assert(sizeof(struct sgx_secs) == 4096 && sizeof(struct sgx_sigstruct) == 1808, "layout");
_Static_assert(sizeof(struct sgx_frame) == 200 && sizeof(struct sgx_report) == 432, "layout");
_Static_assert(sizeof(struct sgx_target_info) == 512 && sizeof(struct sgx_key_request) == 512,
	       "layout");

/* A leaf that runs inside an enclave. Returns RAX, which is a status for the leaves that have one. */
static inline uint64_t enclu(uint64_t leaf, const void *rbx, const void *rcx, const void *rdx)
{
	__asm__ volatile("enclu" : "+a"(leaf) : "b"(rbx), "c"(rcx), "d"(rdx) : "memory", "cc");
	return leaf;
}

#endif
