// Accesses that the host can make fault, by taking a page away. Each function returns its value
// in RAX and a status in RDX. None has anything on the stack when it can fault, so the handler
// can send it to `guarded_fault`.
//
// The host can also cause a fault between two instructions, by upsetting the delivery of a #HV.
// So only the access itself is guarded: a `PVALIDATE` that has run must never be reported as failed.

.pushsection .rodata.guarded, "a"
.balign 8
guarded_ranges:
.popsection

// Guards the code from label 8 to here.
.macro guard
9:
.pushsection .rodata.guarded, "a"
    .quad 8b, 9b
.popsection
.endm

.pushsection .text.guarded, "ax"
.globl guarded_ranges, guarded_ranges_end, guarded_fault, guarded_copy, guarded_zero
.globl guarded_load, guarded_store, guarded_exchange, guarded_pvalidate, guarded_rmpadjust

guarded_load:
8:  mov rax, [rdi]
    guard
    xor edx, edx
    ret

guarded_store:
8:  mov [rdi], rsi
    guard
    xor edx, edx
    ret

guarded_exchange:
    mov rax, rsi
8:  lock cmpxchg [rdi], rdx
    guard
    xor edx, edx
    ret

guarded_pvalidate:
    mov rax, rdi
    mov ecx, esi
8:  pvalidate
    guard
    setc dl
    movzx edx, dl
    ret

guarded_rmpadjust:
    mov rax, rdi
    mov ecx, esi
8:  rmpadjust
    guard
    xor edx, edx
    ret

guarded_copy:
8:  cmp rdx, 32
    jb 3f
2:  movups xmm0, [rsi]
    movups xmm1, [rsi + 16]
    movups [rdi], xmm0
    movups [rdi + 16], xmm1
    add rsi, 32
    add rdi, 32
    sub rdx, 32
    cmp rdx, 32
    jae 2b
3:  cmp rdx, 8
    jb 4f
    movsq                       // A page-table entry is read in one piece.
    sub rdx, 8
    jmp 3b
4:  mov rcx, rdx
    rep movsb
    guard
    xor edx, edx
    ret

guarded_zero:
8:  xorps xmm0, xmm0
    add rsi, rdi
2:
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rdi + 16 * \n], xmm0
.endr
    add rdi, 256
    cmp rdi, rsi
    jb 2b
    guard
    xor edx, edx
    ret

guarded_fault:
    mov edx, {faulted}
    ret
.popsection

.pushsection .rodata.guarded, "a"
guarded_ranges_end:
.popsection
