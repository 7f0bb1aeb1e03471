//! The arguments of calls on pages.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most entries in one batch. It bounds how long the guest's interrupts wait.
pub const MAX_BATCH: u64 = 1024;

/// One entry of a batch. A call ignores the fields that it does not name.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PageOp {
    /// Of the page, from the enclave's base.
    pub offset: u64,
    /// Of a page of the guest's.
    pub address: u64,
    pub flags: u64,
    /// Bit n measures bytes 256n to 256n + 255.
    pub chunks: u32,
    pub result: u32,
    /// Authenticates an encrypted page.
    pub tag: [u8; 16],
}

/// [`PageOp::flags`] for the calls that take no SECINFO.
pub mod page_flag {
    /// `EREMOVE`: give `WRONG_PAGE` unless the enclave has accepted the page's trimming.
    pub const ONLY_TRIMMED: u64 = 1;
    /// `EWB`: give `RECENTLY_USED` if the page was used since the last such try.
    pub const ONLY_IDLE: u64 = 1;
}

/// A process's mapping of part of an enclave.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Grant {
    /// A page-aligned linear address. What lies outside the enclave is ignored.
    pub start: u64,
    pub end: u64,
    /// Read, write and execute in bits 0 to 2. Zero is a mapping that allows nothing.
    pub permissions: u64,
}

const _: () = assert!(size_of::<PageOp>() == 48);
