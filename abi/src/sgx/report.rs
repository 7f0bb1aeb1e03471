//! REPORT, TARGETINFO and KEYREQUEST: the operands of `EREPORT` and `EGETKEY`.

use super::Attributes;
use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The part of a REPORT that its MAC covers: an enclave's identity, and 64 bytes of its choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ReportBody {
    /// The machine's security version.
    pub cpusvn: [u8; 16],
    /// The extra state that an asynchronous exit saves.
    pub miscselect: u32,
    /// Reserved.
    pub reserved1: [u8; 12],
    /// The enclave's extended product ID.
    pub isvextprodid: [u8; 16],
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
    pub reserved4: [u8; 42],
    /// Its product family.
    pub isvfamilyid: [u8; 16],
    /// The data that the enclave gave to `EREPORT`.
    pub reportdata: [u8; 64],
}

/// REPORT, as `EREPORT` writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Report {
    /// The enclave's identity and data.
    pub body: ReportBody,
    /// The value that selects the MAC's key.
    pub keyid: [u8; 32],
    /// The AES-CMAC of the body, under the target's report key.
    pub mac: [u8; 16],
}

/// TARGETINFO: the identity of the enclave that is to check a report.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TargetInfo {
    /// The target's MRENCLAVE.
    pub measurement: [u8; 32],
    /// The enclave's attributes.
    pub attributes: Attributes,
    /// Reserved.
    pub reserved1: [u8; 2],
    /// The security version of its configuration.
    pub configsvn: u16,
    /// The extra state that an asynchronous exit saves.
    pub miscselect: u32,
    /// Reserved.
    pub reserved2: [u8; 8],
    /// The configuration that its loader chose.
    pub configid: [u8; 64],
    /// Reserved.
    pub reserved3: [u8; 384],
}

/// The values of KEYREQUEST.KEYNAME.
pub mod key_name {
    /// The key of launch tokens.
    pub const EINITTOKEN: u16 = 0;
    /// The provisioning key.
    pub const PROVISION: u16 = 1;
    /// The provisioning seal key.
    pub const PROVISION_SEAL: u16 = 2;
    /// The key that checks reports for this enclave.
    pub const REPORT: u16 = 3;
    /// The seal key.
    pub const SEAL: u16 = 4;
}

bitflags::bitflags! {
    /// KEYREQUEST.KEYPOLICY: the parts of an enclave's identity on which its key depends.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct KeyPolicy: u16 {
        /// Its measurement.
        const MRENCLAVE = 1 << 0;
        /// Its signer.
        const MRSIGNER = 1 << 1;
        /// Leaves its product ID out.
        const NOISVPRODID = 1 << 2;
        /// Its configuration.
        const CONFIGID = 1 << 3;
        /// Its product family.
        const ISVFAMILYID = 1 << 4;
        /// Its extended product ID.
        const ISVEXTPRODID = 1 << 5;
    }
}

/// KEYREQUEST: the key that an enclave asks `EGETKEY` for.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct KeyRequest {
    /// A [`key_name`].
    pub keyname: u16,
    /// The [`KeyPolicy`].
    pub keypolicy: u16,
    /// The enclave's security version that the key is for.
    pub isvsvn: u16,
    /// Reserved.
    pub reserved1: [u8; 2],
    /// The machine's security version that the key is for.
    pub cpusvn: [u8; 16],
    /// The attributes on which the key depends.
    pub attributemask: Attributes,
    /// A value of the caller's that selects one of many keys.
    pub keyid: [u8; 32],
    /// The bits of MISCSELECT on which the key depends.
    pub miscmask: u32,
    /// The configuration's security version that the key is for.
    pub configsvn: u16,
    /// Reserved.
    pub reserved2: [u8; 434],
}

const _: () = assert!(size_of::<ReportBody>() == 384 && size_of::<Report>() == 432);
const _: () = assert!(offset_of!(ReportBody, isvprodid) == 256);
const _: () = assert!(size_of::<TargetInfo>() == 512 && offset_of!(TargetInfo, configid) == 64);
const _: () = assert!(size_of::<KeyRequest>() == 512 && offset_of!(KeyRequest, miscmask) == 72);
