.pushsection .text.libc, "ax"
.globl memcpy, memmove, memset, memcmp, bcmp, opaque_copy

// The last 16 bytes may overlap those before them. They are read first, for `memmove`'s sake.
memcpy:
opaque_copy:
    mov rax, rdi
    cmp rdx, 16
    jb 5f
    sub rdx, 16
    movups xmm4, [rsi + rdx]
    lea rcx, [rdi + rdx]
    jmp 3f
2:  movups xmm0, [rsi]
    movups xmm1, [rsi + 16]
    movups xmm2, [rsi + 32]
    movups xmm3, [rsi + 48]
    movups [rdi], xmm0
    movups [rdi + 16], xmm1
    movups [rdi + 32], xmm2
    movups [rdi + 48], xmm3
    add rsi, 64
    add rdi, 64
3:  sub rdx, 64
    jae 2b
    add rdx, 64
    jz 32f
31: movups xmm0, [rsi]
    movups [rdi], xmm0
    add rsi, 16
    add rdi, 16
    sub rdx, 16
    jg 31b
32: movups [rcx], xmm4
    ret
4:  mov rcx, [rsi]
    mov [rdi], rcx
    add rsi, 8
    add rdi, 8
5:  sub rdx, 8
    jae 4b
    add rdx, 8
    jz 7f
6:  mov cl, [rsi]
    mov [rdi], cl
    inc rsi
    inc rdi
    dec rdx
    jnz 6b
7:  ret

memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae opaque_copy
    mov rax, rdi
    jmp 3f
2:  mov rcx, [rsi + rdx]
    mov [rdi + rdx], rcx
3:  sub rdx, 8
    jae 2b
    add rdx, 8
    jz 5f
4:  mov cl, [rsi + rdx - 1]
    mov [rdi + rdx - 1], cl
    dec rdx
    jnz 4b
5:  ret

memset:
    movzx esi, sil
    mov rax, 0x0101010101010101
    imul rsi, rax
    movq xmm0, rsi
    punpcklqdq xmm0, xmm0
    mov rax, rdi
    cmp rdx, 16
    jb 5f
    sub rdx, 16
    movups [rdi + rdx], xmm0
    jmp 3f
2:  movups [rdi], xmm0
    movups [rdi + 16], xmm0
    movups [rdi + 32], xmm0
    movups [rdi + 48], xmm0
    movups [rdi + 64], xmm0
    movups [rdi + 80], xmm0
    movups [rdi + 96], xmm0
    movups [rdi + 112], xmm0
    add rdi, 128
3:  sub rdx, 128
    jae 2b
    add rdx, 128
    jz 7f
31: movups [rdi], xmm0
    add rdi, 16
    sub rdx, 16
    jg 31b
    ret
4:  mov [rdi], rsi
    add rdi, 8
5:  sub rdx, 8
    jae 4b
    add rdx, 8
    jz 7f
6:  mov [rdi], sil
    inc rdi
    dec rdx
    jnz 6b
7:  ret

memcmp:
bcmp:
    xor eax, eax
    mov rcx, -8
22: add rcx, 8                  // Past the words that are equal, then a byte at a time.
    lea r8, [rcx + 8]
    cmp r8, rdx
    ja 3f
    mov r8, [rdi + rcx]
    cmp r8, [rsi + rcx]
    je 22b
    jmp 3f
2:  movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    sub eax, r8d
    jnz 4f
    inc rcx
3:  cmp rcx, rdx
    jb 2b
4:  ret
.popsection
