//! The IDT, and exceptions in ring 0. The entry code is in `exception.s`.

use crate::area::{self, EXCEPTION_IST, HV_IST, KERNEL_CODE, Local, TablePointer};
use crate::{boot, guarded, ring3};
use core::arch::{asm, global_asm};
use core::mem::offset_of;
use nestedsgx_abi::protocol::vector;
use nestedsgx_abi::sgx::Registers;
use nestedsgx_abi::snp::LARGE_PAGE;
use nestedsgx_abi::snp::ghcb::exit;
use nestedsgx_svsm_core::cpuid;
use spin::Once;

pub const HV: u8 = 28;

global_asm!(
    include_str!("exception.s"),
    area = const LARGE_PAGE,
    exception_stack = const area::EXCEPTION_STACK.end,
    main_rsp = const offset_of!(Local, main_rsp),
    context = const offset_of!(Local, context),
    rip = const offset_of!(Registers, rip),
    rflags = const offset_of!(Registers, rflags),
    user_code = const area::USER_CODE,
    user_data = const area::USER_DATA,
    hv = const HV,
    verw_operand = sym nestedsgx_ghcb::msr::VERW_OPERAND,
    with_error_code = const (1 << 8) | (0x1f << 10) | (1 << 17) | (1 << 21) | (3 << 29),
    in_ring0 = sym in_ring0,
    nested_hv = sym nested_hv,
    initial_state = sym ring3::INITIAL_STATE,
);

// `exception.s` stores the registers in the order of their encoding.
const _: () = assert!(offset_of!(Registers, rsp) == 32 && offset_of!(Registers, r15) == 120);

unsafe extern "C" {
    safe static exception_stubs: [[u8; 16]; 32];
    safe static hv_entry: u8;
}

/// No gate is open to ring 3, and there is none for an external interrupt.
pub fn load_idt() {
    static IDT: Once<[[u64; 2]; 32]> = Once::new();
    let idt = IDT.call_once(|| {
        core::array::from_fn(|vector| {
            let (entry, stack) = match vector as u8 {
                HV => (&raw const hv_entry as u64, HV_IST),
                _ => (&raw const exception_stubs[vector] as u64, EXCEPTION_IST),
            };
            let kind = (u64::from(KERNEL_CODE) << 16) | (u64::from(stack) << 32) | (0x8e << 40);
            [(entry & 0xffff) | kind | ((entry >> 16) << 48), entry >> 32]
        })
    });
    let pointer = TablePointer {
        limit: size_of_val(idt) as u16 - 1,
        base: idt.as_ptr() as u64,
    };
    // SAFETY: the table is static, and `area::load_descriptors` has provided its stacks.
    unsafe { asm!("lidt [{}]", in(reg) &pointer, options(nostack, preserves_flags)) };
}

/// The address of the last page fault.
pub fn fault_address() -> u64 {
    let cr2;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, cr2", out(reg) cr2, options(nostack, preserves_flags)) };
    cr2
}

#[repr(C)]
struct Frame {
    /// RAX, RBX, RCX and RDX.
    abcd: [u64; 4],
    other_registers: [u64; 6],
    vector: u64,
    error_code: u64,
    rip: u64,
}

extern "C" fn in_ring0(frame: &mut Frame) {
    let Frame {
        vector,
        error_code,
        rip,
        ..
    } = *frame;
    if vector == vector::VC.into() && error_code == exit::CPUID {
        // The processor itself gives this code, and only for a CPUID: the host cannot inject a #VC.
        let [leaf, _, subleaf, _] = frame.abcd.map(|register| register as u32);
        frame.abcd = cpuid::own_lookup(boot::cpuid_page(), leaf, subleaf).map(u64::from);
        frame.rip += 2;
    } else if vector == vector::VC.into() && error_code == exit::MSR {
        // A host that was asked to emulate a speculation barrier could leave it out.
        fatal!(
            "the host intercepts MSR {:#x}; choose a CPU model with ibpb, ibrs and amd-ssbd",
            frame.abcd[2] as u32
        );
    } else if let Some(recovery) = guarded::recovery(rip) {
        (frame.rip, frame.abcd[3]) = (recovery, guarded::FAULTED);
    } else if vector == vector::PF.into() {
        fatal!(
            "page fault at {rip:#x} on {:#x} (error code {error_code:#x})",
            fault_address()
        );
    } else {
        fatal!("exception {vector} at {rip:#x} (error code {error_code:#x})");
    }
}

extern "C" fn nested_hv() -> ! {
    fatal!("the host raised #HV before the last one was handled");
}
