/* The probe: an enclave that does whatever a test asks, and says how it went. It guards nothing. */
#ifndef TESTS_PROBE_H
#define TESTS_PROBE_H

#include "sgx.h"

/* The operands are a, b, c and d of the request. */
enum probe_function {
	READ,		/* the word at a */
	WRITE,		/* b to the word at a */
	COPY,		/* c bytes from b to a */
	CALL,		/* the code at a */
	LEAF,		/* ENCLU with RAX, RBX, RCX, RDX = a, b, c, d */
	PAGE_LEAF,	/* leaf a on page b, with SECINFO.FLAGS c and source d */
	REPORT,		/* to a */
	GET_KEY,	/* request a, key to b */
	INSTRUCTION,	/* number a of INSTRUCTIONS */
	COUNT,		/* increments the word at a until the word at b is not 0 */
	ADD,		/* 1 to the word at a, atomically, b times */
	ECHO_OCALL,	/* OCALL a with the word b. Returns the result plus the word that came back */
	WAKE,		/* stores b in the futex at a, then makes OCALL 0 with its address */
	HOLD_STATE,	/* COUNT with seed c in the vector registers, FS and GS. Returns if intact */
	CHECKSUM,	/* checksum() of b bytes from offset a of the heap, with window c */
	XGETBV,
	TIME_STAMP,
	CPUID,		/* returns EBX */
	NEST,		/* raises #UD, and #DE in its handler. Returns the vectors seen, as bytes */
};

enum on_fault {
	/* End the function, and describe the exception. */
	GIVE_UP,
	/* Run the instruction again. */
	RETRY,
	/* Step over a two-byte instruction, with EMULATED_EBX in RBX. */
	EMULATE,
};

#define EMULATED_EBX 0x756e6547

struct request {
	uint64_t a, b, c, d;
	enum on_fault on_fault;
	/* The answer: the function's value, and the last exception as the SSA had it. */
	uint64_t value, faults, maddr, rip;
	uint32_t exitinfo, errcd;
};

/*
 * X(name, code, the vector that it raises or -1). RDI and RSI point at zeros in the enclave, and the
 * instruction under test has the label 0.
 */
#define INSTRUCTIONS(X)                                                          \
	X(cpuid, "xor %eax, %eax; 0: cpuid", VECTOR_UD)                          \
	X(syscall, "mov $39, %eax; 0: syscall", VECTOR_UD)                       \
	X(sysenter, "0: sysenter", VECTOR_UD)                                    \
	X(int_0x80, "0: int $0x80", VECTOR_UD)                                   \
	X(int_n_3, "0: .byte 0xcd, 3", VECTOR_UD)                                \
	X(int_n_14, "0: int $14", VECTOR_UD)                                     \
	X(int_n_29, "0: int $29", VECTOR_UD)                                     \
	X(int3, "0: int3", VECTOR_UD)                                            \
	X(in, "0: in $0x80, %al", VECTOR_UD)                                     \
	X(out, "mov $0x3f8, %edx; 0: out %ax, %dx", VECTOR_UD)                   \
	X(ins, "mov $1, %ecx; 0: rep insb", VECTOR_UD)                           \
	X(outs, "0: outsl", VECTOR_UD)                                           \
	X(rdpmc, "xor %ecx, %ecx; 0: rdpmc", VECTOR_UD)                          \
	X(getsec, "0: getsec", VECTOR_UD)                                        \
	X(vmcall, "0: vmcall", VECTOR_UD)                                        \
	X(vmfunc, "0: vmfunc", VECTOR_UD)                                        \
	X(vmmcall, "0: vmmcall", VECTOR_UD)                                      \
	X(vmgexit, "0: .byte 0xf3, 0x0f, 0x01, 0xd9", -1)                        \
	X(encls, "0: encls", VECTOR_UD)                                          \
	X(sgdt, "0: sgdt (%rdi)", VECTOR_UD)                                     \
	X(sidt, "0: sidt (%rdi)", VECTOR_UD)                                     \
	X(sldt, "0: sldt %eax", VECTOR_UD)                                       \
	X(str, "0: str %eax", VECTOR_UD)                                         \
	X(far_call, "0: lcall *(%rdi)", VECTOR_UD)                               \
	X(far_jump, "0: ljmp *(%rdi)", VECTOR_UD)                                \
	X(far_return, "push $8; push %rdi; 0: lretq", VECTOR_UD)                 \
	X(ud2, "0: ud2", VECTOR_UD)                                              \
	X(hlt, "0: hlt", VECTOR_GP)                                              \
	X(cli, "0: cli", VECTOR_GP)                                              \
	X(rdmsr, "mov $0xc0010130, %ecx; 0: rdmsr", VECTOR_GP)                   \
	X(read_cr3, "0: mov %cr3, %rax", VECTOR_GP)                              \
	X(eenter, "mov $2, %eax; 0: enclu", VECTOR_GP)                           \
	X(eresume, "mov $3, %eax; 0: enclu", VECTOR_GP)                          \
	X(edeccssa_in_frame_0, "mov $9, %eax; 0: enclu", VECTOR_GP)              \
	X(unknown_leaf, "mov $0x1234, %eax; 0: enclu", VECTOR_GP)                \
	X(non_canonical, "mov $1 << 60, %rax; 0: mov (%rax), %rax", VECTOR_GP)   \
	X(misaligned_sse, "0: movaps 1(%rdi), %xmm0", VECTOR_GP)                 \
	X(divide, "0: divl (%rdi)", VECTOR_DE)                                   \
	X(avx, "0: vzeroupper", -1)

#define INSTRUCTION_NUMBER(name, code, vector) INSTRUCTION_##name,
enum { INSTRUCTIONS(INSTRUCTION_NUMBER) };

#define CHECKSUM_FACTOR 6364136223846793005
#define CHECKSUM_TERM 1442695040888963407

/*
 * Fills the words, then reads them back. Each page mixes in the word at `window`, if there is one.
 * The probe and the test both run this.
 */
static inline uint64_t checksum(volatile uint64_t *words, size_t size, uint64_t seed,
				const volatile uint64_t *window)
{
	uint64_t state = seed;

	for (size_t i = 0; i < size / 8; i++)
		words[i] = state = state * CHECKSUM_FACTOR + CHECKSUM_TERM;
	for (size_t i = 0; i < size / 8; i++) {
		if (window && i % 512 == 0)
			state += *window;
		state = (state << 7 | state >> 57) + words[i];
	}
	return state;
}

#endif
