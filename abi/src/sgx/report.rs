//! REPORT, TARGETINFO and KEYREQUEST: the operands of `EREPORT` and `EGETKEY`.

use super::Attributes;
use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ReportBody {
    pub cpusvn: [u8; 16],
    pub miscselect: u32,
    pub reserved1: [u8; 12],
    pub isvextprodid: [u8; 16],
    pub attributes: Attributes,
    pub mrenclave: [u8; 32],
    pub reserved2: [u8; 32],
    pub mrsigner: [u8; 32],
    pub reserved3: [u8; 32],
    pub configid: [u8; 64],
    pub isvprodid: u16,
    pub isvsvn: u16,
    pub configsvn: u16,
    pub reserved4: [u8; 42],
    pub isvfamilyid: [u8; 16],
    pub reportdata: [u8; 64],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Report {
    pub body: ReportBody,
    pub keyid: [u8; 32],
    pub mac: [u8; 16],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TargetInfo {
    pub measurement: [u8; 32],
    pub attributes: Attributes,
    pub reserved1: [u8; 2],
    pub configsvn: u16,
    pub miscselect: u32,
    pub reserved2: [u8; 8],
    pub configid: [u8; 64],
    pub reserved3: [u8; 384],
}

/// KEYREQUEST.KEYNAME.
pub mod key_name {
    pub const EINITTOKEN: u16 = 0;
    pub const PROVISION: u16 = 1;
    pub const PROVISION_SEAL: u16 = 2;
    pub const REPORT: u16 = 3;
    pub const SEAL: u16 = 4;
}

bitflags::bitflags! {
    /// KEYREQUEST.KEYPOLICY.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct KeyPolicy: u16 {
        const MRENCLAVE = 1 << 0;
        const MRSIGNER = 1 << 1;
        const NOISVPRODID = 1 << 2;
        const CONFIGID = 1 << 3;
        const ISVFAMILYID = 1 << 4;
        const ISVEXTPRODID = 1 << 5;
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KeyRequest {
    pub keyname: u16,
    pub keypolicy: u16,
    pub isvsvn: u16,
    pub reserved1: [u8; 2],
    pub cpusvn: [u8; 16],
    pub attributemask: Attributes,
    pub keyid: [u8; 32],
    pub miscmask: u32,
    pub configsvn: u16,
    pub reserved2: [u8; 434],
}

const _: () = assert!(size_of::<ReportBody>() == 384 && size_of::<Report>() == 432);
const _: () = assert!(offset_of!(ReportBody, isvprodid) == 256);
const _: () = assert!(size_of::<TargetInfo>() == 512 && offset_of!(TargetInfo, configid) == 64);
const _: () = assert!(size_of::<KeyRequest>() == 512 && offset_of!(KeyRequest, miscmask) == 72);
