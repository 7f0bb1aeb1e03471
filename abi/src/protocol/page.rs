//! The arguments of calls on pages.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most entries in one batch. It bounds how long the guest's interrupts wait.
pub const MAX_BATCH: u64 = 1024;

/// One entry of a batch. A call ignores the fields that it does not name.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PageOp {
    /// The page's offset from the enclave's base.
    pub offset: u64,
    /// The address of a page of the guest's.
    pub address: u64,
    /// SECINFO flags, [`page_flag`]s or a form, as the call says.
    pub flags: u64,
    /// The chunks to measure. Bit n stands for bytes 256n to 256n + 255.
    pub chunks: u32,
    /// The entry's status, from the calls that go on past a failure.
    pub result: u32,
    /// The AES-GCM tag of an encrypted page.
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
    /// The page-aligned linear address at which the mapping begins. What lies outside the enclave
    /// is ignored.
    pub start: u64,
    /// The page-aligned address at which the mapping ends.
    pub end: u64,
    /// Read, write and execute in bits 0 to 2. Zero is a mapping that allows nothing.
    pub permissions: u64,
}

const _: () = assert!(size_of::<PageOp>() == 48);
