//! TCS and the SSA frame: the state of an enclave thread.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

bitflags::bitflags! {
    /// TCS.FLAGS.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TcsFlags: u64 {
        /// A debugger may step the thread and set breakpoints.
        const DBGOPTIN = 1 << 0;
        /// The thread may be notified of asynchronous exits.
        const AEXNOTIFY = 1 << 1;
    }
}

/// The start of a TCS page. The rest of the page is reserved and must be zero.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Tcs {
    /// A word for the machine's own use.
    pub state: u64,
    /// The [`TcsFlags`].
    pub flags: u64,
    /// The offset of the first SSA frame.
    pub ossa: u64,
    /// The index of the current SSA frame.
    pub cssa: u32,
    /// The number of SSA frames.
    pub nssa: u32,
    /// The offset of the entry point.
    pub oentry: u64,
    /// The asynchronous exit pointer, for the machine's own use.
    pub aep: u64,
    /// The offset at which FS begins.
    pub ofsbase: u64,
    /// The offset at which GS begins.
    pub ogsbase: u64,
    /// The limit of FS, which 64-bit mode ignores.
    pub fslimit: u32,
    /// The limit of GS, which 64-bit mode ignores.
    pub gslimit: u32,
}

/// The general registers, in the order of the SSA.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Registers {
    /// The register RAX.
    pub rax: u64,
    /// The register RCX.
    pub rcx: u64,
    /// The register RDX.
    pub rdx: u64,
    /// The register RBX.
    pub rbx: u64,
    /// The register RSP.
    pub rsp: u64,
    /// The register RBP.
    pub rbp: u64,
    /// The register RSI.
    pub rsi: u64,
    /// The register RDI.
    pub rdi: u64,
    /// The register R8.
    pub r8: u64,
    /// The register R9.
    pub r9: u64,
    /// The register R10.
    pub r10: u64,
    /// The register R11.
    pub r11: u64,
    /// The register R12.
    pub r12: u64,
    /// The register R13.
    pub r13: u64,
    /// The register R14.
    pub r14: u64,
    /// The register R15.
    pub r15: u64,
    /// The register RFLAGS.
    pub rflags: u64,
    /// The register RIP.
    pub rip: u64,
}

/// GPRSGX: the saved registers in the last bytes of an SSA frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GprSgx {
    /// The general registers.
    pub registers: Registers,
    /// RSP outside the enclave.
    pub ursp: u64,
    /// RBP outside the enclave.
    pub urbp: u64,
    /// The cause of the exit. Bits 7:0 are the vector, 10:8 the type, and 31 says that they are
    /// valid.
    pub exitinfo: u32,
    /// Reserved.
    pub reserved: [u8; 3],
    /// The thread's flags for AEX-Notify. Bit 0 asks `ERESUME` for a notification.
    pub aexnotify: u8,
    /// The base of FS.
    pub fsbase: u64,
    /// The base of GS.
    pub gsbase: u64,
}

/// EXINFO: the details of a #PF or #GP. It lies just below [`GprSgx`] when MISCSELECT asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ExInfo {
    /// The address of a page fault.
    pub maddr: u64,
    /// The error code.
    pub errcd: u32,
    /// Reserved.
    pub reserved: u32,
}

const _: () = assert!(size_of::<Tcs>() == 72 && offset_of!(Tcs, oentry) == 32);
const _: () = assert!(size_of::<GprSgx>() == 184 && offset_of!(GprSgx, exitinfo) == 160);
