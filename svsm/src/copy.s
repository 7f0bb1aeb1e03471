// The guarded functions that move many bytes. The firmware's XCR0 has AVX. The monitor's benchmark
// includes this file too, with a `guard` that does nothing.

.pushsection .text.copy, "ax"
.globl guarded_copy, guarded_zero

// It goes upwards, so that the prefetcher runs on from one page into the next. The last 32 bytes may
// overlap those before them, so a byte that changes meanwhile has one of its values.
guarded_copy:
8:  cmp rdx, 32
    jb 5f
    jmp 3f
2:
.irp n, 0, 1, 2, 3, 4, 5, 6, 7
    vmovups ymm0, [rsi + 32 * \n]
    vmovups [rdi + 32 * \n], ymm0
.endr
    add rsi, 256
    add rdi, 256
3:  sub rdx, 256
    jae 2b
    add rdx, 256
    jnz 41f
    jmp 42f
4:  vmovups ymm0, [rsi]
    vmovups [rdi], ymm0
    add rsi, 32
    add rdi, 32
41: sub rdx, 32
    ja 4b
    vmovups ymm0, [rsi + rdx]
    vmovups [rdi + rdx], ymm0
42: vzeroupper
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
