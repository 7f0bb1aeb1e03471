/* Entry in flat 32-bit mode, and the means to try something that may fault. */
	.section .entry, "ax"
	.code32
	mov $0x20, %eax			/* PAE */
	or $0x40200, %eax		/* OSXSAVE, OSFXSR */
	mov %eax, %cr4
	mov $0x004, %eax		/* CPUID by the MSR protocol: EBX of 0x8000001f */
	or $1 << 30, %eax
	mov $0x8000001f, %edx
	mov $0xc0010130, %ecx
	wrmsr
	rep; vmmcall
	rdmsr
	and $63, %edx
	xor %ebx, %ebx
	bts %edx, %ebx			/* the C-bit, in the upper half of an entry */
	mov %ebx, c_bit + 4
	movl $pointer_table + 7, top_table
	movl $0x87, pointer_table
	mov %ebx, pointer_table + 4
	mov $top_table, %eax
	mov %eax, %cr3
	mov $0xc0000080, %ecx
	rdmsr
	or $0x900, %eax			/* LME, NXE */
	wrmsr
	mov $0x80010031, %eax
	mov %eax, %cr0
	lgdt gdt_pointer
	ljmp $8, $1f
	.code64
1:	mov $16, %eax
	mov %eax, %ss
	mov $stack_top, %esp
	call main

/* attempt(action): returns when the action does, or at its first exception. */
	.globl attempt
attempt:
	.irp name, rbx, rbp, r12, r13, r14, r15
	push %\name
	.endr
	push recovery
	mov %rsp, recovery
	movq $-1, fault
	call *%rdi
recover:
	mov recovery, %rsp
	pop recovery
	.irp name, r15, r14, r13, r12, rbp, rbx
	pop %\name
	.endr
	ret

/* in_ring_3(action): leaves only by an exception. */
	.globl in_ring_3
in_ring_3:
	push $0x23
	push $user_stack_top - 8
	push $2
	push $0x1b
	push %rdi
	iretq

/* Sixteen bytes for each vector. */
	.balign 16
	.globl gates
gates:
	.set vector, 0
	.rept 32
	.balign 16
	.if ((0x20027d00 >> vector) & 1) == 0
	push $0
	.endif
	push $vector
	jmp exception
	.set vector, vector + 1
	.endr

exception:
	cmpq $28, (%rsp)		/* #HV at ring 0 is counted, and the code goes on */
	jne 2f
	testb $3, 24(%rsp)
	jnz 2f
	lock incq hv_count
	add $16, %rsp
	iretq
2:	pop fault
	pop fault + 8
	pop fault + 16
	pop fault + 24
	jmp recover

	.data
	.globl gdt, top_table, pointer_table, c_bit
gdt:	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00affb000000ffff, 0x00cff3000000ffff
	.quad 0, 0
gdt_pointer:
	.word 55
	.quad gdt
recovery:
	.quad 0
c_bit:	.quad 0
	.balign 4096
top_table:
	.skip 4096
pointer_table:
	.skip 4096
	.skip 4096
user_stack_top:
	.skip 16384
stack_top:

	.section .note.GNU-stack, "", @progbits
