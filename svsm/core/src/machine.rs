//! The instructions behind the core protocol. Nothing here checks whose page an address is.

use core::mem::offset_of;
use core::ops::Range;
use nestedsgx_abi::snp::PageSize;
use nestedsgx_abi::snp::svsm::status;
use nestedsgx_abi::snp::vmsa::Vmsa;

/// Where a VMSA has the registers of a call: RAX, RCX, RDX, R8 and R9.
pub const CALL_REGISTERS: [usize; 5] = [
    offset_of!(Vmsa, rax),
    offset_of!(Vmsa, rcx),
    offset_of!(Vmsa, rdx),
    offset_of!(Vmsa, r8),
    offset_of!(Vmsa, r9),
];

/// The access raised an exception: the host has taken the page away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// Why `PVALIDATE` or `RMPADJUST` changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Fault,
    /// What the instruction left in EAX.
    Code(u32),
    /// `PVALIDATE` found the page in the wanted state already.
    Unchanged,
}

impl Failure {
    pub const SIZE_MISMATCH: Self = Self::Code(6);

    pub(crate) fn status(self) -> u32 {
        match self {
            Self::Fault => status::INVALID_ADDRESS,
            Self::Code(code) => status::INSTRUCTION + code.min(0xf),
            Self::Unchanged => status::FAIL_UNCHANGED,
        }
    }
}

/// What `RMPADJUST` gives a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    None,
    Full,
    /// The page can be run, and read: Linux reads a VMSA after it has created the vCPU.
    Vmsa,
    /// The page can be run, and the level has no access.
    FirmwareVmsa,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoSuchVcpu;

/// Addresses are guest-physical, and are accessed as private memory.
pub trait Machine {
    fn pvalidate(&self, page: u64, size: PageSize, validate: bool) -> Result<(), Failure>;
    fn rmpadjust(&self, page: u64, size: PageSize, vmpl: u8, access: Access)
    -> Result<(), Failure>;

    fn read(&self, from: u64, to: &mut [u8]) -> Result<(), Fault>;
    fn write(&self, to: u64, from: &[u8]) -> Result<(), Fault>;
    fn zero(&self, page: u64, size: PageSize) -> Result<(), Fault>;
    fn load(&self, at: u64) -> Result<u64, Fault>;
    fn store(&self, at: u64, value: u64) -> Result<(), Fault>;
    /// Atomic. Returns what the word was.
    fn compare_exchange(&self, at: u64, old: u64, new: u64) -> Result<u64, Fault>;

    /// Sets or clears bits of a word, atomically.
    fn change_bits(&self, at: u64, bits: u64, set: bool) -> Result<(), Fault> {
        let mut old = self.load(at)?;
        loop {
            let new = if set { old | bits } else { old & !bits };
            match self.compare_exchange(at, old, new)? {
                seen if seen == old => return Ok(()),
                seen => old = seen,
            }
        }
    }

    /// The [`CALL_REGISTERS`] of the VMSA in this page.
    fn load_call(&self, vmsa: u64) -> Result<[u64; 5], Fault> {
        let mut values = [0; 5];
        for (value, offset) in values.iter_mut().zip(CALL_REGISTERS) {
            *value = self.load(vmsa + offset as u64)?;
        }
        Ok(values)
    }

    fn store_call(&self, vmsa: u64, values: [u64; 5]) -> Result<(), Fault> {
        let mut registers = CALL_REGISTERS.into_iter().zip(values);
        registers.try_for_each(|(offset, value)| self.store(vmsa + offset as u64, value))
    }

    /// Flushes the TLBs of every level on every vCPU.
    fn flush_tlbs(&self);
    /// When it returns, no enclave can reach these pages.
    fn withdraw_from_enclaves(&self, pages: Range<u64>);
    /// Starts the firmware's vCPU number `index` on the host's vCPU `apic_id`.
    fn start_vcpu(&self, index: usize, apic_id: u32) -> Result<(), NoSuchVcpu>;
}
