//! SIGSTRUCT: the signer's certificate for an enclave.

use super::Attributes;
use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// SIGSTRUCT: an enclave's identity, signed with RSA-3072. The big numbers are little-endian.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SigStruct {
    /// Always [`HEADER`](Self::HEADER).
    pub header: [u8; 16],
    /// 0x8086 for Intel, and otherwise 0.
    pub vendor: u32,
    /// The date of signing, in BCD.
    pub date: u32,
    /// Always [`HEADER2`](Self::HEADER2).
    pub header2: [u8; 16],
    /// A value for the signer's own use.
    pub swdefined: u32,
    /// Reserved.
    pub reserved1: [u8; 84],
    /// The modulus of the signer's key.
    pub modulus: [u8; 384],
    /// Always [`EXPONENT`](Self::EXPONENT).
    pub exponent: u32,
    /// The PKCS #1 v1.5 signature.
    pub signature: [u8; 384],
    /// The extra state that an asynchronous exit saves.
    pub miscselect: u32,
    /// The bits of MISCSELECT that must match.
    pub miscmask: u32,
    /// Reserved. It starts with the two CET bytes, which must be zero on a machine without CET.
    pub reserved2: [u8; 4],
    /// Its product family.
    pub isvfamilyid: [u8; 16],
    /// The enclave's attributes.
    pub attributes: Attributes,
    /// The attributes that must match.
    pub attributemask: Attributes,
    /// The MRENCLAVE that is signed.
    pub enclavehash: [u8; 32],
    /// Reserved.
    pub reserved3: [u8; 16],
    /// The enclave's extended product ID.
    pub isvextprodid: [u8; 16],
    /// Its product ID.
    pub isvprodid: u16,
    /// Its security version.
    pub isvsvn: u16,
    /// Reserved.
    pub reserved4: [u8; 12],
    /// The first quotient with which a processor checks the signature.
    pub q1: [u8; 384],
    /// The second such quotient.
    pub q2: [u8; 384],
}

impl SigStruct {
    /// The first constant of the format.
    pub const HEADER: [u8; 16] = [6, 0, 0, 0, 0xe1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0];
    /// The second constant of the format.
    pub const HEADER2: [u8; 16] = [1, 1, 0, 0, 0x60, 0, 0, 0, 0x60, 0, 0, 0, 1, 0, 0, 0];
    /// The only public exponent that SGX accepts.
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
