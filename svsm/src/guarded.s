// Accesses that the host can make fault, by taking a page away. Each function returns its value
// in RAX and a status in RDX. None has anything on the stack when it can fault, so the handler
// can send it to `guarded_fault`.
//
// The host can also cause a fault between two instructions, by upsetting the delivery of a #HV.
// So only the access itself is guarded: a `PVALIDATE` that has run must never be reported as failed.

// Guards the code from label 8 to here.
.macro guard
9:
.pushsection .guards, "a"
    .quad 8b, 9b, guarded_fault
.popsection
.endm

.pushsection .text.guarded, "ax"
.globl guarded_pvalidate, guarded_rmpadjust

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

guarded_fault:
    ret
.popsection
