// The launch enters here in flat 32-bit mode, with paging off. This code maps the image and what lies
// below it, both where they are and at IMAGE_BASE, and calls `start` with the C-bit's mask.

.pushsection .text.entry, "ax"
.code32
.globl launch_entry
launch_entry:
    lidt no_idt - {base}
    lgdt boot_gdt_pointer - {base}
    cld

    // The C-bit's position is in EBX of leaf 0x8000001f, in the page that the AMD-SP validated.
    mov ${cpuid} + 16, %esi
    mov {cpuid}, %ecx
    cmp $64, %ecx
    ja 9f
1:  sub $1, %ecx
    jb 9f
    add $48, %esi
    cmpl $0x8000001f, -48(%esi)
    jne 1b
    mov -48 + 28(%esi), %ecx
    and $63, %ecx
    cmp $42, %ecx               // It must lie above all the addresses that we support.
    jb 9f
    cmp $51, %ecx
    ja 9f
    mov $1, %ebp
    shl %cl, %ebp

.macro link table, index, target
    movl ${tables} - {base} + \target + 3, {tables} - {base} + \table + 8 * \index
    mov %ebp, {tables} - {base} + \table + 8 * \index + 4
.endm
    link {root}, 0, {top}
    link {root}, 511, {top}
    link {top}, 0, {image}
    link {top}, 510, {image}
    mov ${tables} - {base} + {image}, %edi
    mov $0x83, %eax
2:  mov %eax, (%edi)
    mov %ebp, 4(%edi)
    add $8, %edi
    add $0x200000, %eax
    cmp ${image_limit}, %eax
    jb 2b

    mov ${tables} - {base} + {root}, %eax
    mov %eax, %cr3
    mov ${cr4}, %eax
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    mov ${efer}, %eax
    xor %edx, %edx
    wrmsr
    mov ${cr0}, %eax
    mov %eax, %cr0
    ljmp $8, $3f - {base}

9:  mov $0xc0010130, %ecx       // With no C-bit there is no log. Ask the host to end the VM.
    mov $0x100, %eax
    xor %edx, %edx
    wrmsr
    rep vmmcall
    jmp 9b

.code64
3:  mov ${block} + {block_bytes}, %rsp
    mov %ebp, %edi
    shl $32, %rdi
    mov ${start}, %rax
    call *%rax

.balign 8
boot_gdt:
    .quad 0, 0x00af9b000000ffff
boot_gdt_pointer:
    .word 15
    .long boot_gdt - {base}
no_idt:
    .word 0
    .long 0
.popsection
