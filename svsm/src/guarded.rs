//! Accesses whose fault is an error for the caller, not the end of the VM.
//!
//! Any other access that faults is fatal. That includes `memcpy`, whose callers could not know
//! that it had stopped short.

use core::arch::{asm, global_asm};
use nestedsgx_svsm_core::machine::{Failure, Fault};

const UNCHANGED: u64 = 1;
/// What the handler puts in RDX.
pub const FAULTED: u64 = 2;

global_asm!(include_str!("guarded.s"));

#[repr(C)]
pub struct Outcome {
    value: u64,
    status: u64,
}

impl Outcome {
    #[inline(always)]
    pub fn value(self) -> Result<u64, Fault> {
        (self.status != FAULTED).then_some(self.value).ok_or(Fault)
    }

    pub fn instruction_result(self) -> Result<(), Failure> {
        match (self.status, self.value as u32) {
            (FAULTED, _) => Err(Failure::Fault),
            (_, code @ 1..) => Err(Failure::Code(code)),
            (UNCHANGED, _) => Err(Failure::Unchanged),
            _ => Ok(()),
        }
    }
}

/// An entry of the section `.guards`.
#[repr(C)]
struct Guard {
    start: u64,
    end: u64,
    recovery: u64,
}

unsafe extern "C" {
    safe static guards: [Guard; 0];
    safe static guards_end: [Guard; 0];

    pub fn guarded_copy(to: u64, from: u64, length: usize) -> Outcome;
    /// The length must be a positive multiple of 256.
    pub fn guarded_zero(at: u64, length: u64) -> Outcome;
    pub fn guarded_pvalidate(page: u64, size: u32, validate: u32) -> Outcome;
    pub fn guarded_rmpadjust(page: u64, size: u32, attributes: u64) -> Outcome;
}

/// Runs one instruction, and gives `Err(Fault)` if it faults. The handler then goes on after it,
/// and has changed no register but RDX.
macro_rules! guarded {
    ($instruction:literal, $($operands:tt)*) => {{
        let status: u64;
        asm!(
            "2:", $instruction, "3:",
            ".pushsection .guards, \"a\"", ".quad 2b, 3b, 3b", ".popsection",
            $($operands)*, inout("rdx") 0u64 => status, options(nostack),
        );
        if status == 0 { Ok(()) } else { Err(Fault) }
    }};
}

/// # Safety
/// For this and the next two: no Rust object may live at the address.
#[inline(always)]
pub unsafe fn guarded_load(at: u64) -> Result<u64, Fault> {
    let value;
    // SAFETY: left to the caller.
    unsafe { guarded!("mov {}, [{}]", lateout(reg) value, in(reg) at) }.map(|()| value)
}

#[inline(always)]
pub unsafe fn guarded_store(at: u64, value: u64) -> Result<(), Fault> {
    // SAFETY: left to the caller.
    unsafe { guarded!("mov [{}], {}", in(reg) at, in(reg) value) }
}

/// Returns what the word was.
#[inline(always)]
pub unsafe fn guarded_exchange(at: u64, mut old: u64, new: u64) -> Result<u64, Fault> {
    // SAFETY: left to the caller.
    unsafe { guarded!("lock cmpxchg [{}], {}", in(reg) at, in(reg) new, inout("rax") old) }
        .map(|()| old)
}

/// Where to go on after a fault at `rip`, if the access there is guarded.
pub fn recovery(rip: u64) -> Option<u64> {
    let (first, end) = (&raw const guards, &raw const guards_end);
    let count = (end.addr() - first.addr()) / size_of::<Guard>();
    // SAFETY: the linker has put the guards, and nothing else, between the two symbols.
    let all = unsafe { core::slice::from_raw_parts(first.cast::<Guard>(), count) };
    let guard = all.iter().find(|it| (it.start..it.end).contains(&rip));
    guard.map(|guard| guard.recovery)
}
