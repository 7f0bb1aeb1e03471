# Entry from a multiboot loader, and from a start-up IPI.

.set LOAD_ADDRESS, 0x100000
.set MULTIBOOT_MAGIC, 0x1badb002
# Memory map wanted; load addresses given here.
.set MULTIBOOT_FLAGS, 0x10002
# PAE, OSFXSR, OSXMMEXCPT, OSXSAVE.
.set HOST_CR4, 0x40620
# PE, MP, ET, NE, WP, PG.
.set HOST_CR0, 0x80010033
# LME, NXE, SVME.
.set HOST_EFER, 0x1900

.macro enter_long_mode
	mov $HOST_CR4, %eax
	mov %eax, %cr4
	mov $0xc0000080, %ecx
	mov $HOST_EFER, %eax
	xor %edx, %edx
	wrmsr
	mov $HOST_CR0, %eax
	mov %eax, %cr0
.endm

.macro load_data_segments
	mov $16, %eax
	mov %eax, %ds
	mov %eax, %es
	mov %eax, %ss
.endm

.macro descriptors
	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
.endm

.section .boot, "awx"
.code32
.globl image_start
image_start:
	.long MULTIBOOT_MAGIC, MULTIBOOT_FLAGS, -(MULTIBOOT_MAGIC + MULTIBOOT_FLAGS)
	.long LOAD_ADDRESS, LOAD_ADDRESS, 0, 0, LOAD_ADDRESS + (1f - image_start)
1:	cli
	cld
	# Move to the top of low RAM, where no firmware expects to be launched. EBP is the new base.
	mov 8(%ebx), %ebp
	shl $10, %ebp
	add $LOAD_ADDRESS, %ebp
	mov $(image_end - image_start), %eax
	sub %eax, %ebp
	and $~0xfff, %ebp
	mov $LOAD_ADDRESS, %esi
	mov %ebp, %edi
	mov $(data_end - image_start), %ecx
	shr $2, %ecx
	rep movsl
	mov $(image_end - image_start), %ecx
	add %ebp, %ecx
	sub %edi, %ecx
	shr $2, %ecx
	xor %eax, %eax
	rep stosl

	# Map the first 512 GiB to themselves.
	mov $(page_tables - image_start), %edi
	add %ebp, %edi
	mov %edi, %cr3
	lea 0x1003(%edi), %eax
	mov %eax, (%edi)
	xor %ecx, %ecx
2:	mov %ecx, %eax
	shl $30, %eax
	or $0x83, %eax
	mov %eax, 0x1000(%edi, %ecx, 8)
	mov %ecx, %eax
	shr $2, %eax
	mov %eax, 0x1004(%edi, %ecx, 8)
	inc %ecx
	cmp $512, %ecx
	jne 2b

	add %ebp, (gdt_pointer + 2 - image_start)(%ebp)
	lgdt (gdt_pointer - image_start)(%ebp)
	mov $(boot_stack_top - image_start), %esp
	add %ebp, %esp
	enter_long_mode
	lea (3f - image_start)(%ebp), %eax
	push $8
	push %eax
	lret

.code64
3:	load_data_segments
	lea boot_stack_top(%rip), %rsp
	lea image_start(%rip), %rbp
	# A static position-independent image has only R_X86_64_RELATIVE relocations.
	lea relocations_start(%rip), %rsi
	lea relocations_end(%rip), %rdi
4:	cmp %rdi, %rsi
	jae 5f
	mov (%rsi), %rax
	mov 16(%rsi), %rdx
	add %rbp, %rdx
	mov %rdx, (%rbp, %rax)
	add $24, %rsi
	jmp 4b
5:	mov %ebx, %edi
	mov %rbp, %rsi
	call {first_cpu}

.globl other_cpu_entry
other_cpu_entry:
	lgdt gdt_pointer(%rip)
	load_data_segments
	mov $1, %edi
	lock xadd %edi, {next_index}(%rip)
	mov %edi, %eax
	imul ${stack_size}, %rax
	add {stacks}(%rip), %rax
	mov %rax, %rsp
	call {other_cpu}

.balign 8
gdt:
	descriptors
gdt_pointer:
	.word 23
	.quad gdt - image_start

# Copied to low memory. Its last two quadwords are CR3 and the address of other_cpu_entry.
.code16
.globl trampoline_start, trampoline_end
trampoline_start:
	cli
	lgdtl %cs:(7f - trampoline_start)
	mov %cs:(trampoline_end - 16 - trampoline_start), %eax
	mov %eax, %cr3
	enter_long_mode
	ljmpl $8, ${trampoline} + (6f - trampoline_start)
.code64
6:	jmp *trampoline_end - 8(%rip)
7:	.word 23
	.long {trampoline} + (8f - trampoline_start)
8:	descriptors
	.quad 0, 0
trampoline_end:

.bss
.balign 4096
.globl page_tables
page_tables:
	.skip 0x2000
	.skip {stack_size}
boot_stack_top:
.text
