//! What the monitor tells the guest about its state. Reserved words are zero.

use crate::sgx::Attributes;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct MachineInfo {
    pub epc_pages: u64,
    pub epc_free: u64,
    /// The pages that hold the EPCM and the shadow page tables.
    pub table_pages: u64,
    pub table_free: u64,
    pub enclaves: u64,
    pub max_enclaves: u64,
    /// The attributes and XFRM that `ECREATE` accepts, as in CPUID leaf 0x12.
    pub attributes: Attributes,
    pub miscselect: u64,
    pub max_enclave_size: u64,
    pub reserved: [u64; 22],
}

/// Events in an enclave's life so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EnclaveCounts {
    pub eenters: u64,
    pub eresumes: u64,
    pub eexits: u64,
    /// Asynchronous exits at the end of a time slice.
    pub interrupts: u64,
    /// Asynchronous exits for anything but a page fault.
    pub exceptions: u64,
    /// Asynchronous exits for a page fault.
    pub page_faults: u64,
    /// Page faults that the monitor served without an exit.
    pub shadow_fills: u64,
    pub evictions: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct EnclaveInfo {
    /// Zero before `EINIT`, as is `mrsigner`.
    pub mrenclave: [u8; 32],
    pub mrsigner: [u8; 32],
    pub attributes: Attributes,
    pub base: u64,
    pub size: u64,
    pub pages: u64,
    pub resident: u64,
    pub counts: EnclaveCounts,
    pub reserved: [u64; 10],
}

const _: () = assert!(size_of::<MachineInfo>() == 256 && size_of::<EnclaveInfo>() == 256);
