/*
 * An enclave that does a hostile kernel's bidding: it copies 1 KiB from RDI to RSI. It leaves with
 * the first word in R8, and in RDX the address from which it read that.
 */
#define EEXIT 4
#define EDECCSSA 9

	.text
	.globl enclave_entry
enclave_entry:
	mov	%rcx, %rbx
	/* It gives up a copy that has faulted. */
	test	%eax, %eax
	jz	1f
	mov	$EDECCSSA, %eax
	enclu
1:	mov	(%rdi), %r8
	mov	%rdi, %rdx
	xchg	%rdi, %rsi
	mov	$128, %ecx
	rep movsq
	mov	$EEXIT, %eax
	enclu

	.section .note.GNU-stack, "", @progbits
