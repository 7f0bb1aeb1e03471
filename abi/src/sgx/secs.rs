//! SECS and ATTRIBUTES: what `ECREATE` is told about an enclave.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

bitflags::bitflags! {
    /// The low half of ATTRIBUTES.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttributeFlags: u64 {
        /// `EINIT` has accepted the enclave.
        const INIT = 1 << 0;
        /// A debugger may read and write it.
        const DEBUG = 1 << 1;
        /// It runs in 64-bit mode.
        const MODE64BIT = 1 << 2;
        /// It may have the provisioning keys.
        const PROVISIONKEY = 1 << 4;
        /// It may have the key of launch tokens.
        const EINITTOKEN_KEY = 1 << 5;
        /// It uses key separation and sharing.
        const KSS = 1 << 7;
        /// Its threads may be notified of asynchronous exits.
        const AEXNOTIFY = 1 << 10;
    }
}

/// The bits of XFRM, which are those of XCR0.
pub mod xfrm {
    /// The x87 registers.
    pub const X87: u64 = 1 << 0;
    /// The XMM registers.
    pub const SSE: u64 = 1 << 1;
    /// The upper halves of the YMM registers.
    pub const AVX: u64 = 1 << 2;
    /// The three components of AVX-512.
    pub const AVX512: u64 = 0b111 << 5;
    /// The rights to protection keys.
    pub const PKRU: u64 = 1 << 9;
    /// The components that every enclave must enable.
    pub const LEGACY: u64 = X87 | SSE;
}

/// MISCSELECT: report #PF and #GP in the SSA.
pub const MISC_EXINFO: u32 = 1;

/// ATTRIBUTES: an enclave's flags and state components.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Attributes {
    /// The [`AttributeFlags`].
    pub flags: u64,
    /// The [`xfrm`] bits.
    pub xfrm: u64,
}

impl Attributes {
    /// Whether all these flags are set.
    pub const fn has(&self, flags: AttributeFlags) -> bool {
        self.flags & flags.bits() == flags.bits()
    }

    /// The bits that are also in `mask`.
    pub const fn masked(&self, mask: &Self) -> Self {
        Self {
            flags: self.flags & mask.flags,
            xfrm: self.xfrm & mask.xfrm,
        }
    }
}

/// SECS, as `ECREATE` reads it.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Secs {
    /// The enclave's size, in bytes.
    pub size: u64,
    /// Its first linear address.
    pub base: u64,
    /// The size of an SSA frame, in pages.
    pub ssa_frame_size: u32,
    /// The extra state that an asynchronous exit saves.
    pub miscselect: u32,
    /// Reserved.
    pub reserved1: [u8; 24],
    /// The enclave's attributes.
    pub attributes: Attributes,
    /// The enclave's measurement.
    pub mrenclave: [u8; 32],
    /// Reserved.
    pub reserved2: [u8; 32],
    /// The SHA-256 of the modulus of its signer's key.
    pub mrsigner: [u8; 32],
    /// Reserved.
    pub reserved3: [u8; 32],
    /// The configuration that its loader chose.
    pub configid: [u8; 64],
    /// Its product ID.
    pub isvprodid: u16,
    /// Its security version.
    pub isvsvn: u16,
    /// The security version of its configuration.
    pub configsvn: u16,
    /// Reserved.
    pub reserved4: [u8; 3834],
}

const _: () = assert!(size_of::<Secs>() == 4096);
const _: () = assert!(offset_of!(Secs, attributes) == 48 && offset_of!(Secs, configsvn) == 260);
