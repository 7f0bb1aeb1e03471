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

/// The error when an access raises an exception, because the host has taken the page away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// The reasons for which `PVALIDATE` or `RMPADJUST` changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The instruction raised an exception.
    Fault,
    /// The instruction left this error in EAX.
    Code(u32),
    /// `PVALIDATE` found the page in the wanted state already.
    Unchanged,
}

impl Failure {
    /// The page has another size in the RMP.
    pub const SIZE_MISMATCH: Self = Self::Code(6);

    pub(crate) fn status(self) -> u32 {
        match self {
            Self::Fault => status::INVALID_ADDRESS,
            Self::Code(code @ ..0x10) => status::INSTRUCTION + code,
            Self::Code(_) => status::FAIL_UNKNOWN,
            Self::Unchanged => status::FAIL_UNCHANGED,
        }
    }
}

/// The kinds of access that `RMPADJUST` gives a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No access.
    None,
    /// Reading, writing and executing.
    Full,
    /// The page can be run, and read: Linux reads a VMSA after it has created the vCPU.
    Vmsa,
    /// The page can be run, and the level has no access.
    FirmwareVmsa,
}

/// The error when the host does not start a vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoSuchVcpu;

/// The instructions that the core protocol needs. Addresses are guest-physical, and are accessed as
/// private memory.
pub trait Machine {
    /// Runs `PVALIDATE`.
    fn pvalidate(&self, page: u64, size: PageSize, validate: bool) -> Result<(), Failure>;
    /// Runs `RMPADJUST`.
    fn rmpadjust(&self, page: u64, size: PageSize, vmpl: u8, access: Access)
    -> Result<(), Failure>;

    /// Copies from memory.
    fn read(&self, from: u64, to: &mut [u8]) -> Result<(), Fault>;
    /// Copies into memory.
    fn write(&self, to: u64, from: &[u8]) -> Result<(), Fault>;
    /// Fills a page with zeros.
    fn zero(&self, page: u64, size: PageSize) -> Result<(), Fault>;
    /// Reads a word.
    fn load(&self, at: u64) -> Result<u64, Fault>;
    /// Writes a word.
    fn store(&self, at: u64, value: u64) -> Result<(), Fault>;
    /// Replaces a word atomically if it is `old`. Returns what it was.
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

    /// Writes the [`CALL_REGISTERS`] of the VMSA in this page.
    fn store_call(&self, vmsa: u64, values: [u64; 5]) -> Result<(), Fault> {
        let mut registers = CALL_REGISTERS.into_iter().zip(values);
        registers.try_for_each(|(offset, value)| self.store(vmsa + offset as u64, value))
    }

    /// Flushes the TLBs of every level on every vCPU.
    fn flush_tlbs(&self);
    /// Takes these pages out of every enclave's reach, before it returns.
    fn withdraw_from_enclaves(&self, pages: Range<u64>);
    /// Starts the firmware's vCPU number `index` on the host's vCPU `apic_id`.
    fn start_vcpu(&self, index: usize, apic_id: u32) -> Result<(), NoSuchVcpu>;
}
