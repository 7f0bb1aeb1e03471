//! The SVSM attestation protocol (SVSM specification 58019, chapter "Attestation Protocol").

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The protocol's number.
pub const PROTOCOL: u32 = 1;
/// The version of it that the firmware serves.
pub const VERSION: u32 = 1;

/// Gives a report on all the services. RCX: a [`Request`]. Returns the sizes of the manifest, the
/// certificates and the report in RCX, RDX and R8, also when a buffer is too short.
pub const ATTEST_SERVICES: u32 = 0;
/// Gives a report on one service, which a [`Service`] after the request names.
pub const ATTEST_SINGLE_SERVICE: u32 = 1;

/// A GUID, in the byte order of UEFI.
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

/// The GUID that begins a [`ServicesManifest`].
pub const SERVICES_MANIFEST: Guid = guid(0x63849ebb_3d92_4670_a1ff_58f9c94b87bb);
/// The GUID of our one service.
pub const NESTEDSGX: Guid = guid(0x521ace87_a128_4fbc_87ab_cbc5ca1529ac);

/// A run of the guest's memory.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Buffer {
    /// Its guest-physical address.
    pub address: u64,
    /// Its size. The upper half is reserved, and so is all above 16 bits for the nonce.
    pub size: u64,
}

/// The buffers of a call.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// The buffer for the report.
    pub report: Buffer,
    /// The guest's nonce.
    pub nonce: Buffer,
    /// The buffer for the manifest.
    pub manifest: Buffer,
    /// The buffer for the certificates. With size 0, the guest wants none.
    pub certificates: Buffer,
}

/// The service that a report is asked for.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Service {
    /// The service's GUID.
    pub guid: Guid,
    /// The version of its manifest.
    pub manifest_version: u32,
    /// Reserved.
    pub reserved: u32,
}

/// Version 0 of our service's manifest.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Manifest {
    /// The number of [our protocol](crate::protocol).
    pub protocol: u32,
    /// The latest version of that protocol.
    pub protocol_version: u32,
    /// The CPUSVN of the current sealing root, or zero.
    pub cpusvn: [u8; 16],
}

/// The services manifest of an SVSM with one service.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ServicesManifest {
    /// [`SERVICES_MANIFEST`].
    pub guid: Guid,
    /// The size of the whole manifest.
    pub size: u32,
    /// The number of services.
    pub count: u32,
    /// The GUID of the one service.
    pub service: Guid,
    /// The offset of its manifest.
    pub service_offset: u32,
    /// The size of its manifest.
    pub service_size: u32,
    /// Its manifest.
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
