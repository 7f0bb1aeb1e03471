//! The page through which a thread enters and leaves an enclave.

use crate::sgx::Registers;
use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Room for every state component that an enclave may enable.
pub const XSAVE_BYTES: usize = 3584;

/// A user-mode thread's registers, apart from its vector state.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Context {
    pub registers: Registers,
    pub fs_base: u64,
    pub gs_base: u64,
    pub pkru: u32,
    pub reserved: u32,
}

/// Why `ENTER` returned.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Exit {
    pub cause: u32,
    /// If it is not `NOTHING`, the driver supplies it and lets the thread go on. Only where it
    /// cannot does it deliver the page fault.
    pub need: u32,
    pub vector: u32,
    pub error_code: u32,
    /// Of a page fault. After an AEX its low 12 bits are zero.
    pub address: u64,
}

/// Page-aligned. Going in, `context` is the thread at its `ENCLU`, with RIP at that instruction.
/// Coming out, it is the thread as SGX would leave it.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Thread {
    pub context: Context,
    pub exit: Exit,
    pub reserved: [u8; 320],
    /// In the standard format, both ways. It holds the components of the enclave's XFRM apart
    /// from PKRU: the driver saves and restores with that mask. After a `FAULT` it is unchanged.
    pub xsave: [u8; XSAVE_BYTES],
}

/// [`Exit::cause`].
pub mod cause {
    pub const EEXIT: u32 = 1;
    /// An AEX with nothing to deliver: the time slice is over.
    pub const INTERRUPT: u32 = 2;
    /// An AEX for an exception, to be delivered at the AEP.
    pub const EXCEPTION: u32 = 3;
    /// The `ENCLU` itself faulted, and the context is unchanged.
    pub const FAULT: u32 = 4;
}

/// [`Exit::need`].
pub mod need {
    pub const NOTHING: u32 = 0;
    /// Fault in the process's own page at the address, for the access in the error code.
    pub const PROCESS_PAGE: u32 = 1;
    /// `GRANT` the mapping around the address, whatever it allows.
    pub const GRANT: u32 = 2;
    /// `ELDU` the enclave's page at the address or, if there is none, `EAUG` it.
    pub const ENCLAVE_PAGE: u32 = 3;
    /// The monitor met a passing shortage. Let other threads run.
    pub const RETRY: u32 = 4;
}

/// x86 exception vectors.
pub mod vector {
    pub const DE: u8 = 0;
    pub const DB: u8 = 1;
    pub const BP: u8 = 3;
    pub const BR: u8 = 5;
    pub const UD: u8 = 6;
    pub const NP: u8 = 11;
    pub const SS: u8 = 12;
    pub const GP: u8 = 13;
    pub const PF: u8 = 14;
    pub const MF: u8 = 16;
    pub const AC: u8 = 17;
    pub const XM: u8 = 19;
    pub const VC: u8 = 29;
}

/// The bits of a page fault's error code.
pub mod page_fault {
    pub const PRESENT: u32 = 1 << 0;
    pub const WRITE: u32 = 1 << 1;
    pub const USER: u32 = 1 << 2;
    pub const FETCH: u32 = 1 << 4;
    pub const KEY: u32 = 1 << 5;
    /// The EPCM refused the access.
    pub const SGX: u32 = 1 << 15;
}

const _: () = assert!(size_of::<Thread>() == 4096 && offset_of!(Thread, xsave) == 512);
const _: () = assert!(offset_of!(Thread, exit) == 168);
