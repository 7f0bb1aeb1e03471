// Every gate switches to a stack of its own, because compiled code keeps data below RSP. Such a
// stack is reused from its top by each event, so a nested event destroys the frame of the one that
// it interrupts. Both handlers therefore never return into themselves.

.pushsection .text.exception, "ax"
.globl exception_stubs, hv_entry, enter_ring3, halt_unless_rung

// Ends `enter_ring3`. The stack holds the vector, the error code and the processor's frame.
.macro leave_ring3
    push rax
    mov rax, rsp
    and rax, -{area}
    mov rax, [rax + {context}]
    pop qword ptr [rax]
    mov [rax + 8], rcx
    mov [rax + 16], rdx
    mov [rax + 24], rbx
    mov [rax + 40], rbp
    mov [rax + 48], rsi
    mov [rax + 56], rdi
.irp n, 8, 9, 10, 11, 12, 13, 14, 15
    mov [rax + 8 * \n], r\n
.endr
    mov rcx, [rsp + 16]
    mov [rax + {rip}], rcx
    mov rcx, [rsp + 32]
    mov [rax + {rflags}], rcx
    mov rcx, [rsp + 40]
    mov [rax + 32], rcx
    pop r8
    pop r9
    jmp left_ring3
.endm

.balign 16
exception_stubs:
.set vector, 0
.rept 32
    .balign 16
    .if ((1 << vector) & {with_error_code}) == 0
    push 0
    .endif
    .byte 0x6a, vector          // push
    jmp exception_common
    .set vector, vector + 1
.endr

exception_common:
    test byte ptr [rsp + 24], 3
    jz 2f
    leave_ring3
2:  cmp qword ptr [rsp + 16], offset ring3_iret
    jne 3f
    pop r8                      // The fault is ring 3's, whose context is still in memory.
    pop r9
    jmp left_ring3
3:  lfence                      // No wrong guess above may bring ring 3's registers further.
    // `in_ring0` returns only to a CPUID or a guarded access, and itself contains neither.
.irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rax
    push \register
.endr
    mov rdi, rsp
    sub rsp, 520
    fxsave64 [rsp]
    cld
    call {in_ring0}
    fxrstor64 [rsp]
    add rsp, 520
.irp register, rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    pop \register
.endr
    add rsp, 16
    iretq

// The host can raise #HV between any two instructions. In ring 0 the handler changes no register
// and leaves the event in the doorbell page. It only keeps the two pieces of code that have just
// found that page empty from acting on what they found.
hv_entry:
    test byte ptr [rsp + 8], 3
    jz 2f
    push 0
    push {hv}
    leave_ring3
2:  cmp qword ptr [rsp], offset hv_entry
    jb 5f
    cmp qword ptr [rsp], offset hv_end
    jb 4f
    cmp qword ptr [rsp], offset ring3_iret
    ja 3f
    cmp qword ptr [rsp], offset ring3_window
    jb 5f
    mov qword ptr [rsp], offset ring3_rung
    iretq
3:  cmp qword ptr [rsp], offset halt_unless_rung
    jb 5f
    cmp qword ptr [rsp], offset halt_over
    ja 5f
    mov qword ptr [rsp], offset halt_over
5:  iretq
4:  lfence
    and rsp, -{area}
    add rsp, {exception_stack}
    cld
    call {nested_hv}
hv_end:

// RDI: the context, RSI: the XSAVE area, RDX: its mask, RCX: the doorbell.
// Returns the vector in RAX and the error code in RDX.
enter_ring3:
.irp register, rbx, rbp, r12, r13, r14, r15, rsi, rdx
    push \register
.endr
    mov rax, rsp
    and rax, -{area}
    mov [rax + {main_rsp}], rsp
    mov [rax + {context}], rdi
    mov eax, edx
    shr rdx, 32
    xrstor64 [rsi]
    push {user_data}
    push qword ptr [rdi + 32]
    push qword ptr [rdi + {rflags}]
    or dword ptr [rsp], 0x202
    push {user_code}
    push qword ptr [rdi + {rip}]
ring3_window:
    cmp word ptr [rcx], 0
    jne ring3_rung
    mov rax, [rdi]
    mov rcx, [rdi + 8]
    mov rdx, [rdi + 16]
    mov rbx, [rdi + 24]
    mov rbp, [rdi + 40]
    mov rsi, [rdi + 48]
.irp n, 8, 9, 10, 11, 12, 13, 14, 15
    mov r\n, [rdi + 8 * \n]
.endr
    mov rdi, [rdi + 56]
    verw word ptr [rip + {verw_operand}]
ring3_iret:
    iretq

ring3_rung:
    mov r8d, {hv}
    xor r9d, r9d
left_ring3:
    and rsp, -{area}
    mov rsp, [rsp + {main_rsp}]
    push 2                      // Ring 3's AC would turn SMAP off, and its DF would upset copies.
    popfq
    // Ring 3 must not choose the operands of what runs next. The other registers are loaded below.
.irp register, ecx, edi, r10d, r11d
    xor \register, \register
.endr
    pop rdx
    pop rsi
    mov eax, edx
    shr rdx, 32
    xsave64 [rsi]
    xrstor64 [rip + {initial_state}]
    mov rax, r8
    mov rdx, r9
.irp register, r15, r14, r13, r12, rbp, rbx
    pop \register
.endr
    ret

// RDI: the doorbell.
halt_unless_rung:
    cmp word ptr [rdi], 0
    jne halt_over
    sti
    hlt
halt_over:
    cli
    ret
.popsection
