//! Running an enclave's code.

use crate::cpu::{Cpu, XCR0};
use crate::exception::{self, HV};
use crate::paging;
use core::arch::asm;
use nestedsgx_abi::protocol::{Context, XSAVE_BYTES, vector};
use nestedsgx_abi::sgx::Registers;
use nestedsgx_monitor::platform::{Event, XsaveArea};

const PKRU: u64 = 1 << 9;
const DOUBLE_FAULT: u8 = 8;
const MACHINE_CHECK: u8 = 18;

/// Restoring this wipes the vector registers, and gives compiled code the control words that it
/// expects.
pub static INITIAL_STATE: XsaveArea = {
    let mut area = [0; XSAVE_BYTES];
    [area[24], area[25]] = 0x1f80u16.to_le_bytes();
    XsaveArea(area)
};

#[repr(C)]
struct Stop {
    vector: u64,
    error_code: u64,
}

unsafe extern "C" {
    fn enter_ring3(
        registers: &mut Registers,
        xsave: &mut XsaveArea,
        mask: u64,
        doorbell: u64,
    ) -> Stop;
}

/// # Safety
/// Until XCR0 has the firmware's bits again, no code may run that uses more than SSE.
pub unsafe fn set_xcr0(value: u64) {
    // SAFETY: left to the caller.
    unsafe {
        asm!("xsetbv", in("ecx") 0, in("eax") value as u32, in("edx") (value >> 32) as u32, options(nostack))
    };
}

/// As `Platform::run`.
///
/// # Safety
/// `root` must map the firmware, and give ring 3 nothing of the firmware's.
#[inline(always)]
pub unsafe fn run(
    cpu: &Cpu,
    root: u64,
    xfrm: u64,
    context: &mut Context,
    xsave: &mut XsaveArea,
) -> Event {
    // SAFETY: the caller vouches for the table. The firmware uses neither the data segment
    // registers, nor their bases, nor PKRU, and this function is compiled for SSE alone.
    unsafe {
        paging::switch_to(root | paging::encryption_mask());
        if xfrm != cpu.xcr0.get() {
            cpu.xcr0.set(xfrm);
            set_xcr0(xfrm);
        }
        asm!(
            "mov ds, ecx", "mov es, ecx", "mov fs, ecx", "mov gs, ecx",
            "wrfsbase {}", "wrgsbase {}", "wrpkru",
            in(reg) context.fs_base, in(reg) context.gs_base,
            in("eax") context.pkru, in("ecx") 0, in("edx") 0, options(nostack, preserves_flags),
        );
    }
    let stop = loop {
        let (registers, doorbell) = (&mut context.registers, cpu.timer.doorbell());
        // SAFETY: it returns as a C function does, whatever ring 3 has done.
        let stop = unsafe { enter_ring3(registers, xsave, xfrm & !PKRU, doorbell) };
        if stop.vector as u8 != HV || cpu.timer.slice_is_over() {
            break stop;
        }
    };
    // SAFETY: this puts back the firmware's own state.
    unsafe {
        asm!(
            "rdfsbase {}", "rdgsbase {}", "rdpkru",
            out(reg) context.fs_base, out(reg) context.gs_base,
            out("eax") context.pkru, in("ecx") 0, out("edx") _, options(nostack, preserves_flags),
        );
        // A wider XCR0 stays for the next call. Its registers have just been wiped.
        if xfrm & XCR0 != XCR0 {
            cpu.xcr0.set(XCR0);
            set_xcr0(XCR0);
        }
        paging::switch_to(cpu.root);
    }
    let Stop { vector, error_code } = stop;
    let vector = vector as u8;
    // Every `ENCLU` is a #UD.
    let address = if vector == vector::UD {
        0
    } else {
        address_of(vector)
    };
    match vector {
        HV => Event::Timer,
        _ => Event::Exception {
            vector,
            error_code,
            address,
        },
    }
}

/// The address that goes with an exception from ring 3.
#[cold]
#[inline(never)]
fn address_of(vector: u8) -> u64 {
    match vector {
        // Ring 3 cannot be resumed from these.
        DOUBLE_FAULT | MACHINE_CHECK => fatal!("exception {vector} in an enclave"),
        vector::PF => exception::fault_address(),
        _ => 0,
    }
}
