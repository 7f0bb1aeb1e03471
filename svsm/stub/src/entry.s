// The firmware starts the guest here, in flat 32-bit mode, with the upper half of the C-bit's mask
// in EBX. The first 4 GiB are mapped private where they are, and the first GiB shared at 512 GiB.

.pushsection .text.entry, "ax"
.code32
.globl stub_entry
stub_entry:
    lgdt gdt_pointer
    movl $private + 3, root
    mov %ebx, root + 4
    movl $shared + 3, root + 8
    mov %ebx, root + 12
    movl $0x83, shared
.irp gib, 0, 1, 2, 3
    movl $(\gib << 30) + 0x83, private + 8 * \gib
    mov %ebx, private + 8 * \gib + 4
.endr
    mov $root, %eax
    mov %eax, %cr3
    mov $0x660, %eax            // PAE, MCE, OSFXSR, OSXMMEXCPT
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x100, %eax             // LME
    wrmsr
    mov $0x80000033, %eax       // PE, MP, ET, NE, PG
    mov %eax, %cr0
    ljmp $0x10, $2f

.code64
2:  mov $0x18, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $stack_top, %esp
    call {main}

// OVMF's reset vector takes flat 32-bit mode as well as real mode.
.globl jump_to_reset_vector
jump_to_reset_vector:
    push $0x08
    push $3f
    lretq
.code32
3:  mov $0x33, %eax             // PE, MP, ET, NE
    mov %eax, %cr0
    mov $0xc0000080, %ecx
    rdmsr
    and $~0x100, %eax
    wrmsr
    mov $0xfffffff0, %eax
    jmp *%eax
.code64

// The last two selectors are those that Linux's boot protocol asks for.
.balign 8
gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00af9b000000ffff, 0x00cf93000000ffff
gdt_pointer:
    .word 31
    .long gdt
.popsection

.pushsection .bss.entry, "aw", @nobits
.balign 4096
    .skip 0x10000
stack_top:
root:
    .skip 4096
private:
    .skip 4096
shared:
    .skip 4096
.popsection
