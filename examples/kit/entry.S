/* The enclave's only entry point. Nothing that the host left in a register is trusted past here. */
#include "convention.h"

#define EEXIT 4
/* x87, SSE, AVX and AVX-512. PKRU stays as it is. */
#define VECTOR_STATE 0xff

	.macro reset_vector_state
	mov	$VECTOR_STATE, %eax
	xor	%edx, %edx
	xrstor	initial_state(%rip)
	.endm

	.text
/* RAX: the SSA frame in use, RBX: the TCS, RCX: where to return. */
	.globl enclave_entry
enclave_entry:
	mov	%rsp, %r9
	/* Frame n has the nth stack below the TCS, unless an OCALL is waiting on that stack. */
	mov	%rax, %r10
	imul	TCS_TO_THREAD + THREAD_STACK_SPAN(%rbx), %r10
	neg	%r10
	add	%rbx, %r10
	test	%rax, %rax
	jnz	1f
	mov	TCS_TO_THREAD(%rbx), %r11
	test	%r11, %r11
	cmovnz	%r11, %r10
1:	mov	%r10, %rsp
	and	$-16, %rsp

	/* struct entry */
	push	%rax
	push	%r8
	push	%rdx
	push	%rsi
	push	%rdi
	push	%rcx
	push	%rbp
	push	%r9
	/* The host could have set DF or AC, or unmasked floating-point exceptions. */
	push	$0
	popfq
	reset_vector_state
	xor	%ebp, %ebp
	mov	%rsp, %rdi
	call	kit_dispatch
	ud2

/* void kit_exit(kind, first, second, const struct way_out *): leaves nothing else in a register. */
	.globl kit_exit
kit_exit:
	mov	%rdx, %r8
	reset_vector_state
	mov	%r8, %rdx
	.irp r, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d
	xor	%\r, %\r
	.endr
	mov	16(%rcx), %rbx
	mov	8(%rcx), %rbp
	mov	(%rcx), %rsp
	mov	$EEXIT, %eax
	sub	%ecx, %ecx
	enclu

/* long kit_suspend(kind, first, second, const struct way_out *): exits until kit_continue(). */
	.globl kit_suspend
kit_suspend:
	.irp r, rbx, rbp, r12, r13, r14, r15
	push	%\r
	.endr
	sub	$8, %rsp
	stmxcsr	(%rsp)
	fnstcw	4(%rsp)
	mov	%rsp, %gs:0
	jmp	kit_exit

/* void kit_continue(long result) */
	.globl kit_continue
kit_continue:
	mov	%gs:0, %rsp
	movq	$0, %gs:0
	ldmxcsr	(%rsp)
	fldcw	4(%rsp)
	add	$8, %rsp
	.irp r, r15, r14, r13, r12, rbp, rbx
	pop	%\r
	.endr
	mov	%rdi, %rax
	ret

	.section .rodata
	.balign 64
/* An XSAVE area whose header asks for the initial value of every component. */
initial_state:
	.skip	24
	.long	0x1f80
	.skip	4096 - 28

	.section .note.GNU-stack, "", @progbits
