/*
 * Stands in for OVMF: it has the same tables, checks what the stub gave it, and says so on COM1.
 * It needs the simulator's direct ports. A vCPU that comes from reset instead looks for VMPL0's key.
 */
#define ADDRESS(label)	(label - end)
#define SECRETS		0x80d000
#define CPUID		0x80e000
#define CALLING_AREA	0x80f000
#define MAP		0x812000
#define VMPCK0		0x8000020
#define GHCB_MSR	0xc0010130

#define EXPECT(value, place) cmpl $value, place; jne stop

	.code32
main:
	EXPECT(CALLING_AREA, SECRETS + 0x150)
	cmpl $0, CPUID
	je stop
	/* 128 MiB of RAM, then the firmware's 8 MiB. */
	EXPECT(0x8000, MAP + 8)
	EXPECT(8 * 256, MAP + 24 + 8)
	EXPECT(1, MAP + 24 + 16)

	/* QUERY_PROTOCOL, through the new calling area. */
	movb $1, CALLING_AREA
	mov $GHCB_MSR, %ecx
	mov $0x16, %eax
	xor %edx, %edx
	wrmsr
	mov $6, %eax
	mov $1, %ecx
	rep; vmmcall
	EXPECT(0, CALLING_AREA)
	EXPECT(0, %eax)

	mov $ADDRESS(message), %esi
	mov $sev - message, %ecx
	mov $0x3f8, %edx
	rep outsb
stop:
	mov $GHCB_MSR, %ecx
	mov $0x100, %eax
	xor %edx, %edx
	wrmsr
	rep; vmmcall
message:
	.ascii "all is in place\n"

	.code16
reset:
	lgdtl %cs:ADDRESS(gdt_pointer)
	inc %ax
	mov %eax, %cr0
	ljmpl $8, $ADDRESS(read_key)
	.code32
/* Ends the VM with the reason 7:1 if the key is there, and 7:0 if not. */
read_key:
	mov $16, %eax
	mov %eax, %ds
	xor %eax, %eax
	cmpl $0, VMPCK0
	setne %al
	shl $16, %eax
	or $0x7100, %eax
	mov $GHCB_MSR, %ecx
	xor %edx, %edx
	wrmsr
	rep; vmmcall
gdt:
	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
gdt_pointer:
	.word gdt_pointer - gdt - 1
	.long ADDRESS(gdt)

sev:
	.ascii "ASEV"
	.long igvm - sev, 1, 4
	.long SECRETS, 0x1000, 2, CPUID, 0x1000, 3, CALLING_AREA, 0x1000, 4, MAP, 0x1000, 1
igvm:
	.ascii "IGVM"
	.long table - igvm, 1, 2
	.long MAP, 0x1000, 0x100, 0, 8 * 24, 0x101

.macro guid first, second, third, rest
	.long \first
	.word \second, \third
	.quad \rest
.endm
table:
	.long end - sev
	.word 22
	guid 0xdc886566, 0x984a, 0x4798, 0xcc67bfa785555ea7
	.long end - igvm
	.word 22
	guid 0x784fa70e, 0x3176, 0x4677, 0x74e39986b604208a
	.word 1f - table
	guid 0x96b582de, 0x1fb2, 0x45f7, 0x2d085ac566a3eaba
1:	.skip 16
	/* The first three instructions are the same in both modes. */
	mov %cr0, %eax
	test $1, %al
	jz 2f
	.byte 0xe9
	.long main - (. + 4)
2:	.byte 0xe9
	.word reset - (. + 2)
	.skip 1
end:
