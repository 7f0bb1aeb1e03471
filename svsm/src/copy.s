// The guarded functions that move many bytes. The firmware's XCR0 has AVX. The monitor's benchmark
// includes this file too, with a `guard` that does nothing.

.pushsection .text.copy, "ax"
.globl guarded_copy, guarded_zero

// It goes downwards, and the first 32 bytes may overlap those after them, so a byte that changes
// meanwhile has one of its values.
guarded_copy:
8:  cmp rdx, 32
    jb 5f
    sub rdx, 32
    vmovups ymm1, [rsi + rdx]
    vmovups [rdi + rdx], ymm1
    sub rdx, 256
    jb 3f
2:
.irp n, 7, 6, 5, 4, 3, 2, 1, 0
    vmovups ymm0, [rsi + rdx + 32 * \n]
    vmovups [rdi + rdx + 32 * \n], ymm0
.endr
    sub rdx, 256
    jae 2b
3:  add rdx, 256 - 32
    jle 41f
4:  vmovups ymm0, [rsi + rdx]
    vmovups [rdi + rdx], ymm0
    sub rdx, 32
    jg 4b
41: vmovups ymm0, [rsi]
    vmovups [rdi], ymm0
    vzeroupper
    xor edx, edx
    ret
5:  cmp rdx, 8
    jb 6f
    movsq                       // A page-table entry is read in one piece.
    sub rdx, 8
    jmp 5b
6:  mov rcx, rdx
    rep movsb
    guard
    xor edx, edx
    ret

guarded_zero:
8:  vxorps xmm0, xmm0, xmm0
    add rsi, rdi
2:
.irp n, 0, 1, 2, 3, 4, 5, 6, 7
    vmovaps [rdi + 32 * \n], ymm0
.endr
    add rdi, 256
    cmp rdi, rsi
    jb 2b
    guard
    xor edx, edx
    ret
.popsection
