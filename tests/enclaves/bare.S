#include "bare.h"

#define EEXIT 4
#define EDECCSSA 9
/* The first SSA frame is the page after the TCS. */
#define GPRSGX (2 * 4096 - 184)
#define URSP (GPRSGX + 144)
#define AEXNOTIFY (GPRSGX + 167)

	.text
	.globl enclave_entry
enclave_entry:
	test	%eax, %eax
	jnz	notified
	cmp	$BARE_ECHO, %edi
	je	echo
	cmp	$BARE_LOWER_STACK, %edi
	je	lower_stack
	cmp	$BARE_COUNT_NOTIFICATIONS, %edi
	je	count_notifications
	cmp	$BARE_STEPS, %edi
	je	steps
	cmp	$BARE_BASES, %edi
	je	bases

	mov	$BARE_SECRET, %rax
	wrfsbase %rax
	wrgsbase %rax
	vmovq	%rax, %xmm0
	.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
	vpbroadcastq %xmm0, %ymm\n
	.endr
	.irp n, 0, 1, 2, 3, 4, 5, 6, 7
	movq	%rax, %mm\n
	.endr
	ldmxcsr	odd_mxcsr(%rip)
	cmp	$BARE_FILL_AND_LOOP, %edi
	je	1f

	.macro fill_registers
	/* DF, OF, SF, ZF, AF, PF and CF */
	lea	5 * 4096(%rbx), %rsp
	push	$0xcd5
	popfq
	.irp r, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15
	mov	%rax, %\r
	.endr
	.endm

	fill_registers
	ud2
	/* Tell the host, through the word at RSI, that the vector registers are full. */
1:	movq	$1, (%rsi)
	fill_registers
	jmp	.

echo:
	movq	%xmm1, %rdx
	inc	%rsi
	movq	%rsi, %xmm2
leave:
	mov	%rcx, %rbx
	mov	$EEXIT, %eax
	enclu

lower_stack:
	sub	%rsi, URSP(%rbx)
	ud2

steps:
	lea	1f(%rip), %rdx
1:	inc	%rsi
	inc	%rsi
	inc	%rsi
	jmp	leave

bases:
	rdfsbase %rsi
	rdgsbase %rdx
	jmp	leave

/* A notification may come anywhere, so all that the loop needs is in memory. */
count_notifications:
	mov	%rcx, way_out(%rip)
	mov	%rsi, wanted(%rip)
	mov	%rbx, tcs(%rip)
	movq	$0, notifications(%rip)
	movb	$1, AEXNOTIFY(%rbx)
wait:
	mov	notifications(%rip), %rsi
	cmp	wanted(%rip), %rsi
	jb	wait
	mov	tcs(%rip), %rbx
	movb	$0, AEXNOTIFY(%rbx)
	mov	notifications(%rip), %rsi
	mov	way_out(%rip), %rcx
	jmp	leave

notified:
	incq	notifications(%rip)
	mov	$EDECCSSA, %eax
	enclu
	jmp	wait

	.section .rodata
	/* Keeps all that runs above vm.mmap_min_addr when the base is 0. */
	.fill	PADDING
odd_mxcsr:
	.long	0x7fbf

	.bss
way_out:	.skip 8
wanted:		.skip 8
tcs:		.skip 8
notifications:	.skip 8

	.section .note.GNU-stack, "", @progbits
