//! The instructions behind the core protocol. Nothing here checks whose page an address is.

use core::ops::Range;
use nestedsgx_abi::snp::PageSize;
use nestedsgx_abi::snp::svsm::status;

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

    /// Flushes the TLBs of every level on every vCPU.
    fn flush_tlbs(&self);
    /// When it returns, no enclave can reach these pages.
    fn withdraw_from_enclaves(&self, pages: Range<u64>);
    /// Starts the firmware's vCPU number `index` on the host's vCPU `apic_id`.
    fn start_vcpu(&self, index: usize, apic_id: u32) -> Result<(), NoSuchVcpu>;
}
