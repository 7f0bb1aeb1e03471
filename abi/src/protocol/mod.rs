//! NestedSGX's SVSM protocol: the calls that the guest's driver makes to the monitor.
//!
//! As in every SVSM protocol, RAX holds the protocol in bits 63:32 and the [`call`] in bits 31:0,
//! and returns a [`status`]. Arguments are in RCX, RDX, R8 and R9. A value comes back in RCX.
//! Addresses are guest-physical, without the C-bit, and buffers are physically contiguous.
//!
//! The monitor allocates EPC frames itself. The guest names a page by its enclave and its offset
//! in that enclave, and never learns a frame.
//!
//! A *space* names a process: the address of its top-level page table (the one that user mode
//! runs on), plus [`SPACE_FIVE_LEVEL`] if it has five levels.

pub mod fleet;
mod info;
pub mod key_service;
pub mod keys;
pub mod migration;
mod page;
pub mod split;
mod thread;

pub use info::{EnclaveCounts, EnclaveInfo, MachineInfo};
pub use page::{Grant, MAX_BATCH, PageOp, page_flag};
pub use thread::{
    Context, Exit, MOST_SPARE_TICKS, TICK_NANOSECONDS, Thread, XSAVE_BYTES, cause, mailbox, need,
    page_fault, vector,
};

/// The protocol's number: "SGX", in the range that the SVSM specification leaves to vendors.
pub const PROTOCOL: u32 = 0x8053_4758;
/// The protocol's version, as `SVSM_CORE_QUERY_PROTOCOL` reports it.
pub const VERSION: u32 = 4;

/// The bit of a space that says that its page table has five levels.
pub const SPACE_FIVE_LEVEL: u64 = 1;

/// The call numbers.
///
/// A *batch* takes RCX: the enclave, RDX: an array of [`PageOp`], R8: its length, at most
/// [`MAX_BATCH`]. It stops at the first entry that fails, returns that entry's status, and
/// returns in RCX how many were done. When it returns, no TLB holds a translation that it ended.
pub mod call {
    /// Describes the machine. RCX: where to write a [`MachineInfo`](super::MachineInfo).
    pub const MACHINE_INFO: u32 = 0;
    /// Describes an enclave. RCX: the enclave, RDX: where to write an
    /// [`EnclaveInfo`](super::EnclaveInfo).
    pub const ENCLAVE_INFO: u32 = 1;
    /// Creates an enclave. RCX: a SECS. Returns the enclave, a number that is never 0 and never
    /// used again.
    pub const ECREATE: u32 = 2;
    /// Adds and measures pages. Batch. `EADD` from `address` with SECINFO `flags`, then `EEXTEND`
    /// of `chunks`.
    pub const EADD: u32 = 3;
    /// Checks an enclave's signature, and lets it run. RCX: the enclave, RDX: a SIGSTRUCT. Launch
    /// control is flexible: any signer may launch.
    pub const EINIT: u32 = 4;
    /// Removes pages, resident or not. Batch. Takes [`ONLY_TRIMMED`](super::page_flag).
    pub const EREMOVE: u32 = 5;
    /// Removes a whole enclave. RCX: the enclave. `EREMOVE` of every page and the SECS. Repeat it
    /// while it returns [`INCOMPLETE`](super::status::INCOMPLETE).
    pub const DESTROY: u32 = 6;
    /// Runs a thread in an enclave. RCX: the enclave, RDX: a [`Thread`](super::Thread), R8: the
    /// space. Performs the `ENCLU` that the thread is at, and returns at the next exit, within one
    /// time slice and the thread's spare ticks.
    pub const ENTER: u32 = 7;
    /// Reports a mapping of an enclave. RCX: the enclave, RDX: a [`Grant`](super::Grant), R8: the
    /// space. Says how the process has mapped part of the enclave. The monitor may forget a grant,
    /// and then asks again.
    pub const GRANT: u32 = 8;
    /// Takes translations back. RCX: the space, RDX: the first address, R8: the end (exclusive),
    /// R9: a [`withdraw`](super::withdraw) mode. Acts on all enclaves, and never fails for lack of
    /// memory. When it returns, no TLB holds what it withdrew.
    pub const WITHDRAW: u32 = 9;
    /// Forgets a process. RCX: the space. The process is gone: frees its shadow tables and grants.
    pub const RELEASE: u32 = 10;
    /// Adds zeroed, pending pages. Batch.
    pub const EAUG: u32 = 11;
    /// Restricts the permissions of pages. Batch. `flags` has the permissions to keep. The page
    /// need not be resident.
    pub const EMODPR: u32 = 12;
    /// Changes the type of pages. Batch. `flags` has the new type in bits 15:8. The page need not
    /// be resident.
    pub const EMODT: u32 = 13;
    /// Evicts pages. Batch. `EBLOCK`, `ETRACK` and `EWB`: encrypts each page into `address` and
    /// `tag`, and frees its frame. It goes on past an entry that fails, writes each entry's
    /// `result`, and returns in RCX how many were evicted. Takes [`ONLY_IDLE`](super::page_flag)
    /// and the flags of [`split`](super::split), and sets `flags` to the copy's form. Threads need
    /// not leave; the TCS and SSA pages that they are using give `EPC_PAGE_CONFLICT`.
    pub const EWB: u32 = 14;
    /// Loads evicted pages. Batch. Decrypts `address` and `tag`, in the form that `flags` gives,
    /// into a new frame.
    pub const ELDU: u32 = 15;
    /// Reads from a debug enclave. RCX: the enclave, RDX: an offset, R8: a buffer, R9: a length
    /// that stays within one page.
    pub const EDBGRD: u32 = 16;
    /// Writes to a debug enclave. As `EDBGRD`. Of a TCS, only the bytes of FLAGS can be written.
    pub const EDBGWR: u32 = 17;
    /// Makes an `ENTER` each time that another vCPU posts one in the thread's
    /// [`mailbox`](super::mailbox). RCX, RDX and R8: as for `ENTER`. R9 has two limits in TSC
    /// cycles: in bits 31:0 how long to wait for an entry, and in bits 63:32 how long to serve, at
    /// most [`SERVE_CYCLES`](super::mailbox::SERVE_CYCLES). If it returns with the mailbox still
    /// `TAKEN`, that entry is over and has the call's status.
    pub const SERVE: u32 = 18;
    /// The first number of the calls for keys and evidence.
    pub const FIRST_KEY_CALL: u32 = 0x100;
}

/// The modes of `WITHDRAW`, which say what it takes back.
pub mod withdraw {
    /// Translations copied from the process's page tables: call it for each TLB flush.
    pub const PROCESS_PAGES: u64 = 0;
    /// Those, and grants too: call it when a mapping of an enclave changes or ends.
    pub const GRANTS: u64 = 1;
}

/// The statuses that a call returns in EAX. Those below `SGX_ERROR` are the SVSM specification's.
pub mod status {
    /// The call succeeded.
    pub const SUCCESS: u32 = 0;
    /// The call did part of its work, and must be repeated.
    pub const INCOMPLETE: u32 = 0x8000_0000;
    /// No call has this number.
    pub const UNSUPPORTED_CALL: u32 = 0x8000_0002;
    /// An address is not of memory that the guest owns.
    pub const INVALID_ADDRESS: u32 = 0x8000_0003;
    /// An argument is malformed or out of range.
    pub const INVALID_PARAMETER: u32 = 0x8000_0005;
    /// The call cannot be served with these inputs.
    pub const INVALID_REQUEST: u32 = 0x8000_0006;
    /// The call cannot be served now, and may be repeated.
    pub const BUSY: u32 = 0x8000_0007;
    /// The base of SGX's errors, to which an [`ErrorCode`](crate::sgx::ErrorCode) is added.
    pub const SGX_ERROR: u32 = 0x8000_1000;
    /// On Intel the leaf would raise #GP.
    pub const GENERAL_PROTECTION: u32 = 0x8000_2000;
    /// On Intel the leaf would raise #PF: the page is absent, already there, or of the wrong type.
    pub const WRONG_PAGE: u32 = 0x8000_2001;
    /// The page is evicted.
    pub const NOT_RESIDENT: u32 = 0x8000_2002;
    /// No EPC frame is free. Evicting pages helps.
    pub const NO_EPC: u32 = 0x8000_2003;
    /// The monitor has no room for the metadata. Evicting pages does not help.
    pub const NO_MEMORY: u32 = 0x8000_2004;
    /// No enclave has this number.
    pub const NO_ENCLAVE: u32 = 0x8000_2005;
    /// `ONLY_IDLE` spared the page, and began a new period of watching it.
    pub const RECENTLY_USED: u32 = 0x8000_2006;
    /// The AMD-SP or the processor's random numbers failed. A later call may succeed.
    pub const UNAVAILABLE: u32 = 0x8000_2007;
}
