# world_switch(vmcb, registers). The simulator does not use FS, GS or TR, nor floating point,
# so the guest's values of those stay loaded.

.macro each_register operation
	\operation rcx, 1
	\operation rdx, 2
	\operation rbx, 3
	\operation rbp, 5
	\operation rsi, 6
	\operation rdi, 7
	.irp number, 8, 9, 10, 11, 12, 13, 14, 15
	\operation r\number, \number
	.endr
.endm

.macro load_register name, number
	mov {general} + 8 * \number(%rax), %\name
.endm

.macro store_register name, number
	mov %\name, {general} + 8 * \number(%rax)
.endm

.macro read_tsc
	rdtsc
	shl $32, %rdx
	or %rdx, %rax
.endm

.text
.globl world_switch
world_switch:
	.irp name, rbx, rbp, r12, r13, r14, r15, rsi, rdi
	push %\name
	.endr
	xor %ecx, %ecx
	xor %edx, %edx
	mov ${host_xcr0}, %eax
	xrstor64 (%rsi)
	mov {xcr0}(%rsi), %eax
	xsetbv
	push {host_flags}(%rsi)
	popf
	# `Registers::ticks_in_guest` knows how many instructions lie between the two readings.
	read_tsc
	mov %rax, {ticks}(%rsi)
	mov %rsi, %rax
	each_register load_register
	pop %rax
	vmload %rax
	vmrun %rax
	vmsave %rax
	pop %rax
	each_register store_register
	mov %rax, %rsi
	read_tsc
	cli
	sub {ticks}(%rsi), %rax
	mov %rax, {ticks}(%rsi)
	xor %ecx, %ecx
	xgetbv
	mov %eax, {xcr0}(%rsi)
	mov ${host_xcr0}, %eax
	xsetbv
	xsave64 (%rsi)
	.irp name, r15, r14, r13, r12, rbp, rbx
	pop %\name
	.endr
	ret
