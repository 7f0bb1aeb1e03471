# What the compiler expects of a C library.

.text
.globl memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality, _Unwind_Resume

memmove:
	mov %rdi, %rax
	sub %rsi, %rax
	cmp %rdx, %rax
	jae memcpy
	mov %rdi, %rax
	lea -1(%rdi, %rdx), %rdi
	lea -1(%rsi, %rdx), %rsi
	mov %rdx, %rcx
	std
	rep movsb
	cld
	ret

memcpy:
	mov %rdi, %rax
	mov %rdx, %rcx
	shr $3, %rcx
	rep movsq
	mov %edx, %ecx
	and $7, %ecx
	rep movsb
	ret

memset:
	mov %rdi, %r8
	movzbl %sil, %eax
	movabs $0x0101010101010101, %rcx
	imul %rcx, %rax
	mov %rdx, %rcx
	shr $3, %rcx
	rep stosq
	mov %edx, %ecx
	and $7, %ecx
	rep stosb
	mov %r8, %rax
	ret

memcmp:
bcmp:
	xor %eax, %eax
	mov %rdx, %rcx
	jrcxz 1f
	repe cmpsb
	movzbl -1(%rdi), %eax
	movzbl -1(%rsi), %ecx
	sub %ecx, %eax
1:	ret

# The prebuilt core library names these, but nothing unwinds.
rust_eh_personality:
_Unwind_Resume:
	ud2
