//! The secrets page (SEV-SNP firmware ABI), with the fields that the SVSM specification adds.

use core::mem::offset_of;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The page in which the AMD-SP gives a guest its keys.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SecretsPage {
    /// The version of this layout.
    pub version: u32,
    /// Whether the guest is an incoming migration image.
    pub imi_en: u32,
    /// The processor's family, model and stepping.
    pub fms: u32,
    /// Reserved.
    pub reserved: u32,
    /// The errata that the guest should work around.
    pub gosvw: [u8; 16],
    /// Each level's key for messages to the AMD-SP.
    pub vmpck: [[u8; 32]; 4],
    /// Bytes for the guest's own use.
    pub guest_area: [u8; 96],
    /// The fields of a VMSA that register protection scrambles.
    pub vmsa_tweak_bitmap: [u8; 64],
    /// The first address of the SVSM's memory.
    pub svsm_base: u64,
    /// The size of the SVSM's memory.
    pub svsm_size: u64,
    /// The address of the first calling area.
    pub svsm_caa: u64,
    /// The latest version of the core protocol.
    pub svsm_max_version: u32,
    /// The level at which the guest runs.
    pub svsm_guest_vmpl: u8,
    /// Reserved.
    pub svsm_reserved: [u8; 3],
    /// The correction of Secure TSC's frequency.
    pub tsc_factor: u32,
    /// The rest of the page.
    pub rest: [u8; 3740],
}

const _: () = assert!(offset_of!(SecretsPage, vmpck) == 0x20);
const _: () = assert!(offset_of!(SecretsPage, svsm_base) == 0x140);
const _: () = assert!(size_of::<SecretsPage>() == 4096);
