//! The calls on a machine's fleet: the machines that share their sealing roots. docs/design/keys.md
//! gives the rules.
//!
//! The monitor has no storage, so the roots in force come from one place: a *record*, wrapped for this
//! machine, that the guest gives to `LOAD`. Every other call only proposes a record. The guest stores
//! that and then loads it, so no key is given out whose root a crash could lose.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most bytes in a record, and in the message that carries roots to another monitor.
pub const RECORD_BYTES: usize = 160 << 10;
/// The most roots that a fleet can have.
pub const MAX_ROOTS: usize = 256;

/// The call numbers. RCX is a buffer of [`RECORD_BYTES`], and RDX the size of the input at its start.
/// The output replaces the input, and its size comes back in RCX.
pub mod call {
    /// Writes a [`FleetInfo`](super::FleetInfo), and then a [`RootInfo`](super::RootInfo) for each
    /// root, the current one first.
    pub const INFO: u32 = 0x110;
    /// Reads a record, and puts it in force. One that is merely behind the fleet's changes nothing.
    /// Any other gives migration's `MIGRATING` while a source's session has not frozen.
    pub const LOAD: u32 = 0x111;
    /// Proposes a fleet of one. A machine that sealed under format version 1 gives its CPUSVNs, the
    /// current one last, and gets the roots that it had.
    pub const FOUND: u32 = 0x112;
    /// Proposes a new current root, at the platform's latest versions or at the CPUSVN that it reads.
    pub const ROTATE: u32 = 0x113;
    /// Reads a keyring of format version 1. Proposes a record with its keys, unless it has them all.
    pub const IMPORT_KEYRING: u32 = 0x114;
}

/// What `TAKE_ROOTS` does with the roots of another fleet. Any but `NEVER` also takes inherited keys
/// that change what enclaves get.
pub mod join {
    /// Refuses them.
    pub const NEVER: u64 = 0;
    /// Joins it, and drops this machine's own roots.
    pub const REPLACE: u64 = 1;
    /// Joins it, and keeps this machine's own roots for the data that names them.
    pub const KEEP: u64 = 2;
    /// Stays in this machine's own fleet.
    pub const KEEP_FLEET: u64 = 3;
}

/// The statuses that only fleets have. A record that is altered, or was wrapped under another
/// [`Binding`], gives migration's `NOT_AUTHENTIC`.
pub mod refusal {
    /// No record is in force. `ECREATE` gives this too.
    pub const NO_RECORD: u32 = 0x8000_3200;
    /// A root was made under a later policy than the one in force.
    pub const BELOW_FLOOR: u32 = 0x8000_3201;
    /// The roots are another fleet's, or come with keys that displace this one's, and the mode forbids that.
    pub const CHANGES_KEYS: u32 = 0x8000_3202;
    /// The record lacks a root, and keys have been given out.
    pub const LOSES_KEYS: u32 = 0x8000_3203;
    /// The record would change the keys of running enclaves, or make them seal under a weaker root.
    pub const ENCLAVES_RUN: u32 = 0x8000_3204;
    /// No root of the fleet is as strong as all the others, in versions, mitigations and floor.
    pub const NEEDS_ROTATION: u32 = 0x8000_3205;
    /// Two different roots, or inherited keys, have one name.
    pub const NAME_TAKEN: u32 = 0x8000_3206;
    /// The session's two machines do not have the same roots.
    pub const OTHER_ROOTS: u32 = 0x8000_3207;
}

/// The facts of a launch on which the key that wraps a record depends, beside the versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Binding {
    /// The report's `CHIP_ID`.
    pub chip_id: [u8; 64],
    /// The launch measurement. It counts only without an ID block.
    pub measurement: [u8; 48],
    /// The digest of the key that signed the ID block, or zero.
    pub id_key_digest: [u8; 48],
    /// The ID block's `FAMILY_ID`.
    pub family_id: [u8; 16],
    /// The ID block's `IMAGE_ID`.
    pub image_id: [u8; 16],
    /// The launch's `HOST_DATA`, which names the owner.
    pub host_data: [u8; 32],
    /// The launch's SNP guest policy.
    pub guest_policy: u64,
}

/// The state of a machine's fleet, as `INFO` writes it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FleetInfo {
    /// The facts of this launch.
    pub binding: Binding,
    /// The latest versions that the platform gives keys for, with no label.
    pub latest: [u8; 16],
    /// This launch's mitigation vector.
    pub mitigations: u64,
    /// The CPUSVN that the host gave at launch, if `has_launch_cpusvn` is 1. It is for the guest.
    pub launch_cpusvn: [u8; 16],
    /// 1 if the host gave a CPUSVN at launch.
    pub has_launch_cpusvn: u64,
    /// 1 if a key or a root has been given out since the VM started.
    pub is_in_use: u64,
    /// The number of the policy in force, or 0.
    pub policy_number: u64,
    /// How many keys came from keyrings, backups and escrows of format version 1.
    pub inherited_keys: u64,
}

/// The public description of a sealing root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RootInfo {
    /// The root's name.
    pub cpusvn: [u8; 16],
    /// The ID of the fleet in which it was made.
    pub fleet: [u8; 16],
    /// The number of the policy under which it was made. It is never in force under a lower one.
    pub floor: u64,
    /// The root's place in its fleet's rotations: one more than that of the root that it succeeded.
    pub generation: u64,
    /// 1 if it is a chip's own root, as in format version 1.
    pub is_v1: u64,
    /// The mitigation vector of the launch that made it. It is never in force in one that lacks any.
    pub mitigations: u64,
}
