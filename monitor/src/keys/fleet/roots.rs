//! A fleet's sealing roots, and the rules by which two sets of them become one.

use alloc::vec::Vec;

use nestedsgx_abi::protocol::fleet::refusal::{NAME_TAKEN, NEEDS_ROTATION};
use nestedsgx_abi::protocol::fleet::{MAX_ROOTS, RootInfo};
use p384::elliptic_curve::subtle::ConstantTimeEq;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, Immutable, IntoBytes};
use zeroize::Zeroize;

use super::v1::{Inherited, MAX_INHERITED};
use crate::Refusal;
use crate::error::require;
use crate::keys::{CpuSvn, KeyVersion};

/// The label of a CPUSVN that names no root. Each fleet answers for those in its own way.
pub(super) const NO_LABEL: [u8; 4] = [0; 4];

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Root {
    pub info: RootInfo,
    pub secret: [u8; 32],
}

impl Root {
    pub fn name(&self) -> CpuSvn {
        CpuSvn(self.info.cpusvn)
    }

    pub fn is_v1(&self) -> bool {
        self.info.is_v1 != 0
    }

    /// Whether the two would answer one request. A root of version 1 answers to its very name only.
    fn overlaps(&self, other: &Self) -> bool {
        let by_label = !(self.is_v1() && other.is_v1());
        self.name() == other.name() || by_label && self.name().label() == other.name().label()
    }

    fn equals(&self, other: &Self) -> bool {
        let same_secret: bool = self.secret.ct_eq(&other.secret).into();
        self.name() == other.name() && same_secret
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.secret.zeroize();
    }
}

/// Whether `root` is at least as strong as `other`, in each version, its mitigations and its floor.
pub(crate) fn is_as_strong(root: &RootInfo, other: &RootInfo) -> bool {
    let version = KeyVersion {
        cpusvn: CpuSvn(root.cpusvn),
        mitigations: root.mitigations,
    };
    root.floor >= other.floor && version.reaches(other)
}

/// What a record says of its own machine. It is zero in a message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(in crate::keys) struct Member {
    /// The version from which the enrolment keys derive.
    pub enrolled_at: [u8; 16],
    /// 1 if the machine sealed under format version 1, where any CPUSVN had a key.
    pub has_v1_roots: u64,
    /// The mitigations from which the enrolment keys derive. Version 1 of the record ends before this.
    pub enrolled_under: u64,
}

/// The content of a record, or of a message.
///
/// The first root is the current one, and is as strong as all the others. So whatever an enclave can
/// unseal, it never seals again under a weaker root. The lists never grow beyond their allocations,
/// which would leave secrets behind.
pub(in crate::keys) struct Fleet {
    pub member: Member,
    pub(super) roots: Vec<Root>,
    pub(super) inherited: Vec<Inherited>,
}

impl Fleet {
    pub(super) fn empty(member: Member) -> Result<Self, Refusal> {
        let (mut roots, mut inherited) = (Vec::new(), Vec::new());
        let room = roots
            .try_reserve_exact(MAX_ROOTS)
            .and(inherited.try_reserve_exact(MAX_INHERITED));
        room.or(Err(Refusal::NoMemory))?;
        Ok(Self {
            member,
            roots,
            inherited,
        })
    }

    /// A copy to change. Given `other_fleet`, it leaves out what that fleet's roots will answer for.
    pub(super) fn copy(&self, other_fleet: bool) -> Result<Self, Refusal> {
        let mut copy = Self::empty(self.member)?;
        let stays = |name| !other_fleet || CpuSvn(name).label() != NO_LABEL;
        copy.roots.extend(
            self.roots
                .iter()
                .filter(|root| stays(root.info.cpusvn))
                .cloned(),
        );
        copy.inherited.extend(
            self.inherited
                .iter()
                .filter(|key| stays(key.arrived_at))
                .cloned(),
        );
        Ok(copy)
    }

    /// Only for a fleet that [`elect`](Self::elect) has accepted.
    pub fn current(&self) -> RootInfo {
        self.roots[0].info
    }

    /// Whether this fleet was founded with `root`. A root of format version 1 does not count.
    fn is_first(&self, root: &Root) -> bool {
        !root.is_v1() && (root.info.fleet, root.info.generation) == (self.current().fleet, 0)
    }

    /// The root that answers for `asked`: the one that it names, or a later version of that. The fleet's
    /// first root answers where there is no label, so that rotating changes no such key.
    pub(super) fn root_for(&self, asked: CpuSvn) -> Option<&Root> {
        self.roots.iter().find(|root| {
            let is_meant = asked.label() == root.name().label()
                || asked.label() == NO_LABEL && self.is_first(root);
            asked == root.name() || !root.is_v1() && is_meant && !asked.is_beyond(root.name())
        })
    }

    pub(super) fn add(&mut self, root: &Root) -> Result<(), Refusal> {
        if let Some(known) = self.roots.iter().find(|known| known.overlaps(root)) {
            return require(known.equals(root), Refusal::Migration(NAME_TAKEN));
        }
        require(self.roots.len() < MAX_ROOTS, Refusal::NoMemory)?;
        self.roots.push(root.clone());
        Ok(())
    }

    /// Makes the latest of the fleet's strongest roots current. Members with the same roots agree on it.
    pub(super) fn elect(&mut self, fleet: [u8; 16]) -> Result<(), Refusal> {
        let all = || self.roots.iter().map(|root| root.info);
        let fits =
            |root: &RootInfo| root.fleet == fleet && all().all(|other| is_as_strong(root, &other));
        let current = all()
            .filter(fits)
            .max_by_key(|root| (root.generation, root.cpusvn));
        let current = current.ok_or(Refusal::Migration(NEEDS_ROTATION))?;
        self.roots
            .sort_unstable_by_key(|root| (root.info != current, root.info.cpusvn));
        Ok(())
    }

    /// Whether all data that names its CPUSVN, and opens under `other`, opens under this too.
    pub(super) fn keeps(&self, other: &Self) -> bool {
        let other_fleet = self.current().fleet != other.current().fleet;
        let goes = |name| other_fleet && CpuSvn(name).label() == NO_LABEL;
        let has_root =
            |root: &Root| goes(root.info.cpusvn) || self.roots.iter().any(|own| own.equals(root));
        let has_key = |key: &Inherited| {
            goes(key.arrived_at) || self.inherited.iter().any(|own| own.equals(key))
        };
        other.roots.iter().all(has_root) && other.inherited.iter().all(has_key)
    }

    /// Whether enclaves that store no CPUSVN, or ask with no label, find the keys that `old` gave them,
    /// but for a rotation.
    pub(super) fn answers_as(&self, old: &Self) -> bool {
        let current = self.current();
        let mut roots = self
            .roots
            .iter()
            .filter(|root| self.is_first(root) || root.name().label() == NO_LABEL);
        let mut keys = self
            .inherited
            .iter()
            .filter(|key| key.displaces(current.cpusvn));
        current.fleet == old.current().fleet
            && roots.all(|root| old.roots.iter().any(|known| known.equals(root)))
            && keys.all(|key| old.inherited.iter().any(|known| known.equals(key)))
    }

    /// What two members compare, to see whether one has something that the other lacks.
    pub fn digest(&self) -> [u8; 12] {
        let digest =
            Sha256::new_with_prefix(b"NestedSGX fleet").chain_update(self.roots.as_bytes());
        let digest = digest.chain_update(self.inherited.as_bytes()).finalize();
        core::array::from_fn(|i| digest[i])
    }
}
