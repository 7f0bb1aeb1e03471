//! SECS and ATTRIBUTES: what `ECREATE` is told about an enclave.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

bitflags::bitflags! {
    /// The low half of ATTRIBUTES.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttributeFlags: u64 {
        const INIT = 1 << 0;
        const DEBUG = 1 << 1;
        const MODE64BIT = 1 << 2;
        const PROVISIONKEY = 1 << 4;
        const EINITTOKEN_KEY = 1 << 5;
        const KSS = 1 << 7;
        const AEXNOTIFY = 1 << 10;
    }
}

/// The bits of XFRM, which are those of XCR0.
pub mod xfrm {
    pub const X87: u64 = 1 << 0;
    pub const SSE: u64 = 1 << 1;
    pub const AVX: u64 = 1 << 2;
    pub const AVX512: u64 = 0b111 << 5;
    pub const PKRU: u64 = 1 << 9;
    /// What every enclave must enable.
    pub const LEGACY: u64 = X87 | SSE;
}

/// MISCSELECT: report #PF and #GP in the SSA.
pub const MISC_EXINFO: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Attributes {
    pub flags: u64,
    pub xfrm: u64,
}

impl Attributes {
    pub const fn has(&self, flags: AttributeFlags) -> bool {
        self.flags & flags.bits() == flags.bits()
    }

    pub const fn masked(&self, mask: &Self) -> Self {
        Self {
            flags: self.flags & mask.flags,
            xfrm: self.xfrm & mask.xfrm,
        }
    }
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Secs {
    pub size: u64,
    pub base: u64,
    /// In pages.
    pub ssa_frame_size: u32,
    pub miscselect: u32,
    pub reserved1: [u8; 24],
    pub attributes: Attributes,
    pub mrenclave: [u8; 32],
    pub reserved2: [u8; 32],
    pub mrsigner: [u8; 32],
    pub reserved3: [u8; 32],
    pub configid: [u8; 64],
    pub isvprodid: u16,
    pub isvsvn: u16,
    pub configsvn: u16,
    pub reserved4: [u8; 3834],
}

const _: () = assert!(size_of::<Secs>() == 4096);
const _: () = assert!(offset_of!(Secs, attributes) == 48 && offset_of!(Secs, configsvn) == 260);
