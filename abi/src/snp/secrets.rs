//! The secrets page (SEV-SNP firmware ABI), with the fields that the SVSM specification adds.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SecretsPage {
    pub version: u32,
    pub imi_en: u32,
    pub fms: u32,
    pub reserved: u32,
    pub gosvw: [u8; 16],
    /// Each level's key for messages to the AMD-SP.
    pub vmpck: [[u8; 32]; 4],
    pub guest_area: [u8; 96],
    pub vmsa_tweak_bitmap: [u8; 64],
    pub svsm_base: u64,
    pub svsm_size: u64,
    pub svsm_caa: u64,
    pub svsm_max_version: u32,
    pub svsm_guest_vmpl: u8,
    pub svsm_reserved: [u8; 3],
    pub tsc_factor: u32,
    pub rest: [u8; 3740],
}

const _: () = assert!(offset_of!(SecretsPage, vmpck) == 0x20);
const _: () = assert!(offset_of!(SecretsPage, svsm_base) == 0x140);
const _: () = assert!(size_of::<SecretsPage>() == 4096);
