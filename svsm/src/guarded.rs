//! Accesses whose fault is an error for the caller, not the end of the VM.
//!
//! Any other access that faults is fatal. That includes `memcpy`, whose callers could not know
//! that it had stopped short.

use core::arch::global_asm;
use nestedsgx_svsm_core::machine::{Failure, Fault};

const UNCHANGED: u64 = 1;
const FAULTED: u64 = 2;

global_asm!(include_str!("guarded.s"), faulted = const FAULTED);

#[repr(C)]
pub struct Outcome {
    value: u64,
    status: u64,
}

impl Outcome {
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

unsafe extern "C" {
    safe static guarded_ranges: [u64; 2];
    safe static guarded_ranges_end: [u64; 2];
    safe static guarded_fault: u8;

    pub fn guarded_load(at: u64) -> Outcome;
    pub fn guarded_store(at: u64, value: u64) -> Outcome;
    pub fn guarded_exchange(at: u64, old: u64, new: u64) -> Outcome;
    pub fn guarded_copy(to: u64, from: u64, length: usize) -> Outcome;
    /// The length must be a positive multiple of 256.
    pub fn guarded_zero(at: u64, length: u64) -> Outcome;
    pub fn guarded_pvalidate(page: u64, size: u32, validate: u32) -> Outcome;
    pub fn guarded_rmpadjust(page: u64, size: u32, attributes: u64) -> Outcome;
}

/// Where to go on after a fault at `rip`, if the access there is guarded.
pub fn recovery(rip: u64) -> Option<u64> {
    let (first, end) = (&raw const guarded_ranges, &raw const guarded_ranges_end);
    // SAFETY: `guarded.s` has put a pair of addresses for each guard between the two labels.
    let ranges = unsafe { core::slice::from_raw_parts(first, (end.addr() - first.addr()) / 16) };
    let guarded = ranges
        .iter()
        .any(|&[start, end]| (start..end).contains(&rip));
    guarded.then_some(&raw const guarded_fault as u64)
}
