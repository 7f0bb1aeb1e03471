//! SIGSTRUCT: the signer's certificate for an enclave.

use super::Attributes;
use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The big numbers are little-endian.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SigStruct {
    pub header: [u8; 16],
    pub vendor: u32,
    pub date: u32,
    pub header2: [u8; 16],
    pub swdefined: u32,
    pub reserved1: [u8; 84],
    pub modulus: [u8; 384],
    pub exponent: u32,
    pub signature: [u8; 384],
    pub miscselect: u32,
    pub miscmask: u32,
    /// Starts with the two CET bytes, which must be zero on a machine without CET.
    pub reserved2: [u8; 4],
    pub isvfamilyid: [u8; 16],
    pub attributes: Attributes,
    pub attributemask: Attributes,
    pub enclavehash: [u8; 32],
    pub reserved3: [u8; 16],
    pub isvextprodid: [u8; 16],
    pub isvprodid: u16,
    pub isvsvn: u16,
    pub reserved4: [u8; 12],
    pub q1: [u8; 384],
    pub q2: [u8; 384],
}

impl SigStruct {
    pub const HEADER: [u8; 16] = [6, 0, 0, 0, 0xe1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0];
    pub const HEADER2: [u8; 16] = [1, 1, 0, 0, 0x60, 0, 0, 0, 0x60, 0, 0, 0, 1, 0, 0, 0];
    pub const EXPONENT: u32 = 3;

    /// The two runs of bytes that the signature covers, in order.
    pub fn signed_parts(&self) -> [&[u8]; 2] {
        let bytes = self.as_bytes();
        [
            &bytes[..offset_of!(Self, modulus)],
            &bytes[offset_of!(Self, miscselect)..offset_of!(Self, reserved4)],
        ]
    }
}

const _: () = assert!(size_of::<SigStruct>() == 1808);
const _: () = assert!(offset_of!(SigStruct, miscselect) == 900);
const _: () = assert!(offset_of!(SigStruct, enclavehash) == 960);
const _: () = assert!(offset_of!(SigStruct, q1) == 1040);
