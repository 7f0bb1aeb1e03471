// Accesses that the host can make fault, by taking a page away. Each function returns its value
// in RAX and a status in RDX. None has anything on the stack when it can fault, so the handler
// can send it to `guarded_fault`.

.pushsection .text.guarded, "ax"
.globl guarded_start, guarded_fault, guarded_copy, guarded_zero
.globl guarded_load, guarded_store, guarded_exchange, guarded_pvalidate, guarded_rmpadjust

guarded_start:
guarded_load:
    mov rax, [rdi]
    xor edx, edx
    ret

guarded_store:
    mov [rdi], rsi
    xor edx, edx
    ret

guarded_exchange:
    mov rax, rsi
    lock cmpxchg [rdi], rdx
    xor edx, edx
    ret

guarded_pvalidate:
    mov rax, rdi
    mov ecx, esi
    pvalidate
    setc dl
    movzx edx, dl
    ret

guarded_rmpadjust:
    mov rax, rdi
    mov ecx, esi
    rmpadjust
    xor edx, edx
    ret

guarded_copy:
    cmp rdx, 32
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
    xor edx, edx
    ret

guarded_zero:
    xorps xmm0, xmm0
    add rsi, rdi
2:
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rdi + 16 * \n], xmm0
.endr
    add rdi, 256
    cmp rdi, rsi
    jb 2b
    xor edx, edx
    ret

guarded_fault:
    mov edx, {faulted}
    ret
.popsection
