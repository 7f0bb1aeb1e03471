//! The SVSM attestation protocol (SVSM specification 58019, chapter "Attestation Protocol").

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PROTOCOL: u32 = 1;
pub const VERSION: u32 = 1;

/// RCX: a [`Request`]. Returns the sizes of the manifest, the certificates and the report in RCX,
/// RDX and R8, also when a buffer is too short.
pub const ATTEST_SERVICES: u32 = 0;
/// The same, with a [`Service`] after the request.
pub const ATTEST_SINGLE_SERVICE: u32 = 1;

/// In the byte order of UEFI.
pub type Guid = [u8; 16];

const fn guid(value: u128) -> Guid {
    let [
        a0,
        a1,
        a2,
        a3,
        b0,
        b1,
        c0,
        c1,
        d0,
        d1,
        d2,
        d3,
        d4,
        d5,
        d6,
        d7,
    ] = value.to_be_bytes();
    [
        a3, a2, a1, a0, b1, b0, c1, c0, d0, d1, d2, d3, d4, d5, d6, d7,
    ]
}

pub const SERVICES_MANIFEST: Guid = guid(0x63849ebb_3d92_4670_a1ff_58f9c94b87bb);
/// Names our one service.
pub const NESTEDSGX: Guid = guid(0x521ace87_a128_4fbc_87ab_cbc5ca1529ac);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Buffer {
    pub address: u64,
    /// The upper half is reserved, and so is all above 16 bits for the nonce.
    pub size: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub report: Buffer,
    pub nonce: Buffer,
    pub manifest: Buffer,
    /// With size 0, the guest wants none.
    pub certificates: Buffer,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Service {
    pub guid: Guid,
    pub manifest_version: u32,
    pub reserved: u32,
}

/// Version 0 of our service's manifest.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Manifest {
    /// The number and the latest version of [our protocol](crate::protocol).
    pub protocol: u32,
    pub protocol_version: u32,
    pub cpusvn: [u8; 16],
}

/// The services manifest of an SVSM with one service.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ServicesManifest {
    pub guid: Guid,
    pub size: u32,
    pub count: u32,
    pub service: Guid,
    pub service_offset: u32,
    pub service_size: u32,
    pub manifest: Manifest,
}

impl From<Manifest> for ServicesManifest {
    fn from(manifest: Manifest) -> Self {
        Self {
            guid: SERVICES_MANIFEST,
            size: size_of::<Self>() as u32,
            count: 1,
            service: NESTEDSGX,
            service_offset: offset_of!(Self, manifest) as u32,
            service_size: size_of::<Manifest>() as u32,
            manifest,
        }
    }
}

const _: () = assert!(size_of::<Request>() == 0x40 && size_of::<Service>() == 0x18);
