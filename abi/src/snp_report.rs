//! The attestation report of the AMD-SP (SNP firmware ABI 56860, `ATTESTATION_REPORT`).

use core::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The `SIGNATURE_ALGO` value for ECDSA P-384 with SHA-384, the only one defined.
pub const ECDSA_P384_SHA384: u32 = 1;

/// The guest policy that the AMD-SP enforces for the life of a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct GuestPolicy(pub u64);

impl GuestPolicy {
    /// Whether a migration agent may be bound to the guest, and so export all its memory.
    pub const fn allows_migration_agent(self) -> bool {
        self.0 & (1 << 18) != 0
    }

    /// Whether the host may read and write the guest's memory through the AMD-SP.
    pub const fn allows_debug(self) -> bool {
        self.0 & (1 << 19) != 0
    }
}

/// A `TCB_VERSION`. Which byte holds which component depends on the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct TcbVersion(pub [u8; 8]);

/// An `ETCB_VERSION`: the levels of the components that Venice's `TCB_VERSION` leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct ExtendedTcbVersion(pub [u8; 32]);

impl ExtendedTcbVersion {
    /// The level of the microcode.
    pub const fn microcode(self) -> u8 {
        self.0[8]
    }
}

bitflags::bitflags! {
    /// The protections that `PLATFORM_INFO` shows, each at its bit. The values are stored in policies.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PlatformFeatures: u8 {
        /// No thread of the host's shares a core with the guest. It is the inverse of `SMT_EN`.
        const SMT_OFF = 1 << 0;
        /// All of the host's memory is encrypted.
        const TSME = 1 << 1;
        /// The memory corrects errors.
        const ECC = 1 << 2;
        /// The host cannot read the processor's power use.
        const RAPL_OFF = 1 << 3;
        /// The host cannot read the ciphertext of private memory.
        const CIPHERTEXT_HIDING = 1 << 4;
        /// The check for aliased memory has passed.
        const ALIAS_CHECK = 1 << 5;
        /// The IOMMU has the mitigation for unsafe writes.
        const IOMMU_WRITE_SAFE = 1 << 6;
    }
}

/// The kinds of key that sign reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SigningKey {
    /// The VCEK, which is unique to a chip and a TCB version.
    Vcek,
    /// A VLEK, which a cloud provider loads, and its chips share.
    Vlek,
    /// The chip-secret VCEK, whose certificates come from the chip and end at another root.
    Csvcek,
}

/// An ECDSA signature as the AMD-SP writes it: little-endian and zero-extended.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Signature {
    /// The first half.
    pub r: [u8; 72],
    /// The second half.
    pub s: [u8; 72],
    /// Reserved.
    pub reserved: [u8; 368],
}

/// A report of version 2 to 6. A field that a version lacks is reserved, and zero, in it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct AttestationReport {
    /// The version of the report's format.
    pub version: u32,
    /// The security version in the ID block.
    pub guest_svn: u32,
    /// The guest policy of the launch.
    pub policy: GuestPolicy,
    /// The family in the ID block.
    pub family_id: [u8; 16],
    /// The image in the ID block.
    pub image_id: [u8; 16],
    /// The level that the report is for: 0 to 3 if a guest asked for it, and all ones if the host
    /// did.
    pub vmpl: u32,
    /// The algorithm of the signature.
    pub signature_algo: u32,
    /// The TCB version that the platform runs.
    pub current_tcb: TcbVersion,
    /// The bits behind [`platform_features`](Self::platform_features).
    pub platform_info: u64,
    /// The facts about keys: `AUTHOR_KEY_EN` (bit 0), `MASK_CHIP_KEY` (bit 1) and `SIGNING_KEY`
    /// (bits 4:2).
    pub key_info: u32,
    /// Reserved.
    pub reserved_4c: u32,
    /// The 64 bytes that the guest asked to have signed.
    pub report_data: [u8; 64],
    /// The launch measurement.
    pub measurement: [u8; 48],
    /// The 32 bytes that the host gave at launch.
    pub host_data: [u8; 32],
    /// The digest of the key that signed the ID block, or zero if there was none.
    pub id_key_digest: [u8; 48],
    /// The digest of the key that signed that key, or zero.
    pub author_key_digest: [u8; 48],
    /// An ID that lasts for the guest's life.
    pub report_id: [u8; 32],
    /// The same of its migration agent.
    pub report_id_ma: [u8; 32],
    /// The TCB version that the signing key was derived for.
    pub reported_tcb: TcbVersion,
    /// The processor's family, model and stepping. Since version 3.
    pub cpuid: [u8; 3],
    /// Reserved.
    pub reserved_18b: [u8; 21],
    /// The chip's ID, or zero if the host has set `MASK_CHIP_ID`.
    pub chip_id: [u8; 64],
    /// The TCB version below which the platform cannot go back.
    pub committed_tcb: TcbVersion,
    /// Build, minor and major version of the AMD-SP's firmware, and a reserved byte.
    pub current_version: [u8; 4],
    /// The same of the committed firmware.
    pub committed_version: [u8; 4],
    /// The TCB version at the guest's launch.
    pub launch_tcb: TcbVersion,
    /// The mitigations that were in place at launch. Since version 5.
    pub launch_mit_vector: u64,
    /// The mitigations that are in place now. Since version 5.
    pub current_mit_vector: u64,
    /// Reserved.
    pub reserved_208: [u8; 24],
    /// The extended part of the current TCB version. Since version 6, on Venice, as are the next
    /// two.
    pub current_etcb: ExtendedTcbVersion,
    /// The extended part of the TCB version at launch.
    pub launch_etcb: ExtendedTcbVersion,
    /// The extended part of the committed TCB version.
    pub committed_etcb: ExtendedTcbVersion,
    /// Reserved.
    pub reserved_280: [u8; 32],
    /// The AMD-SP's signature of all the above.
    pub signature: Signature,
}

impl AttestationReport {
    /// The size of a report.
    pub const SIZE: usize = size_of::<Self>();

    /// The bytes that the signature covers.
    pub fn signed_bytes(&self) -> &[u8] {
        &self.as_bytes()[..offset_of!(Self, signature)]
    }

    /// The protections that the host has.
    pub const fn platform_features(&self) -> PlatformFeatures {
        PlatformFeatures::from_bits_truncate(self.platform_info as u8 ^ 1)
    }

    /// The key that signed the report, or `None` if it is unsigned or names an unknown kind.
    pub const fn signing_key(&self) -> Option<SigningKey> {
        match (self.key_info >> 2) & 7 {
            0 => Some(SigningKey::Vcek),
            1 => Some(SigningKey::Vlek),
            2 => Some(SigningKey::Csvcek),
            _ => None,
        }
    }
}

const _: () = {
    assert!(AttestationReport::SIZE == 0x4a0);
    assert!(offset_of!(AttestationReport, vmpl) == 0x30);
    assert!(offset_of!(AttestationReport, report_data) == 0x50);
    assert!(offset_of!(AttestationReport, measurement) == 0x90);
    assert!(offset_of!(AttestationReport, host_data) == 0xc0);
    assert!(offset_of!(AttestationReport, reported_tcb) == 0x180);
    assert!(offset_of!(AttestationReport, chip_id) == 0x1a0);
    assert!(offset_of!(AttestationReport, launch_tcb) == 0x1f0);
    assert!(offset_of!(AttestationReport, current_etcb) == 0x220);
    assert!(offset_of!(AttestationReport, signature) == 0x2a0);
};
