.pushsection .text.speculation, "ax"
.globl flush_predictors, wipe_stacks

// On some processors IBPB leaves the return stack alone. So each entry is then made to lead to a trap.
flush_predictors:
    mov ecx, {pred_cmd}
    mov eax, {ibpb}
    xor edx, edx
    wrmsr
    mov ecx, {entries}
2:  call 3f
    int3
3:  dec ecx
    jnz 2b
    add rsp, 8 * {entries}
    lfence
    ret

// Zeroes all that lies below RSP in the two large stacks. The processor marks each page that is
// written, so only those need it. RSI is the end of a page, and RDI points to that page's entry.
wipe_stacks:
    vzeroall
    mov rsi, rsp
    and rsi, -{area}
    mov rdi, [rsi + {page_table}]
    add rdi, {first} / {page} * 8
    add rsi, {first} + {page}
2:  test byte ptr [rdi], {dirty}
    jz 4f
    lea rax, [rsi - {page}]
3:
.irp n, 0, 1, 2, 3, 4, 5, 6, 7
    vmovaps [rax + 32 * \n], ymm0
.endr
    add rax, 256
    cmp rax, rsi
    jb 3b
    lock and qword ptr [rdi], ~{dirty}
    invlpg [rsi - 1]
4:  add rdi, 8
    add rsi, {page}
    cmp rsi, rsp
    jbe 2b
    lea rdi, [rsi - {page}]     // The page that RSP is in.
    mov rcx, rsp
    sub rcx, rdi
    shr ecx, 3
    xor eax, eax
    rep stosq
    ret
.popsection
