//! TCS and the SSA frame: the state of an enclave thread.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TcsFlags: u64 {
        const DBGOPTIN = 1 << 0;
        const AEXNOTIFY = 1 << 1;
    }
}

/// The start of a TCS page. The rest of the page is reserved and must be zero.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Tcs {
    /// The machine's own.
    pub state: u64,
    pub flags: u64,
    pub ossa: u64,
    pub cssa: u32,
    pub nssa: u32,
    pub oentry: u64,
    pub aep: u64,
    pub ofsbase: u64,
    pub ogsbase: u64,
    pub fslimit: u32,
    pub gslimit: u32,
}

/// The general registers, in the order of the SSA.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rflags: u64,
    pub rip: u64,
}

/// The last bytes of an SSA frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GprSgx {
    pub registers: Registers,
    pub ursp: u64,
    pub urbp: u64,
    /// Bits 7:0 are the vector, 10:8 the type, and 31 says that they are valid.
    pub exitinfo: u32,
    pub reserved: [u8; 3],
    /// Bit 0 asks `ERESUME` for a notification.
    pub aexnotify: u8,
    pub fsbase: u64,
    pub gsbase: u64,
}

/// Lies just below [`GprSgx`] when MISCSELECT asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExInfo {
    pub maddr: u64,
    pub errcd: u32,
    pub reserved: u32,
}

const _: () = assert!(size_of::<Tcs>() == 72 && offset_of!(Tcs, oentry) == 32);
const _: () = assert!(size_of::<GprSgx>() == 184 && offset_of!(GprSgx, exitinfo) == 160);
