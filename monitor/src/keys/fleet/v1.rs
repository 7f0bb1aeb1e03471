//! The keys of format version 1, in which each chip had its own roots and an enclave took its keys
//! along. They come from keyrings, backups and escrows. Nothing writes those formats.

use nestedsgx_abi::protocol::fleet::refusal::NAME_TAKEN;
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::{AttributeFlags, ReportBody};
use p384::elliptic_curve::subtle::ConstantTimeEq;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::roots::{Fleet, NO_LABEL, Root};
use crate::Refusal;
use crate::error::require;
use crate::keys::CpuSvn;
use crate::keys::seal::{Details, Node, Scope, SvnSecrets};

/// Begins a keyring, and the keys in a backup or an escrow.
pub(super) const MAGIC: [u8; 8] = *b"NSGXKEYS";
pub(super) const MAX_INHERITED: usize = 909;

/// Part of a scope's keys, or the word that an identity seals to `cpusvn`.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Inherited {
    /// The digest of a scope, or of an identity.
    subject: [u8; 32],
    cpusvn: [u8; 16],
    /// The root that was current when it came.
    pub arrived_at: [u8; 16],
    reserved: u64,
    /// Both are zero for an identity.
    isv: Node,
    config: Node,
}

impl Inherited {
    /// Whether the two answer the same requests. It looks at no secret.
    fn coincides(&self, other: &Self) -> bool {
        let shape = |it: &Self| {
            (
                it.subject,
                it.cpusvn,
                it.arrived_at,
                it.isv.range(),
                it.config.range(),
            )
        };
        shape(self) == shape(other)
    }

    pub fn equals(&self, other: &Self) -> bool {
        self.coincides(other) && self.as_bytes().ct_eq(other.as_bytes()).into()
    }

    /// Whether it may change a key that an enclave seals with, while `current` is current.
    pub fn displaces(&self, current: [u8; 16]) -> bool {
        CpuSvn(self.cpusvn).label() == NO_LABEL || self.arrived_at == current
    }
}

/// The digests by which a build is known: as itself, and as any build of its product.
fn identities(enclave: &ReportBody) -> [[u8; 32]; 2] {
    let debug = enclave.attributes.has(AttributeFlags::DEBUG);
    [(b"build", enclave.mrenclave), (b"maker", enclave.mrsigner)].map(|(kind, name)| {
        let digest = Sha256::new_with_prefix(kind).chain_update(name);
        let digest = digest.chain_update(enclave.isvprodid.as_bytes());
        digest.chain_update([debug.into()]).finalize().into()
    })
}

impl Fleet {
    pub(super) fn check(&self, key: &Inherited) -> Result<(), Refusal> {
        // Else it could lie in wait for a stronger root, and have enclaves seal under itself instead.
        let is_its_root = |root: &Root| root.info.cpusvn == key.arrived_at;
        require(
            self.roots.iter().any(is_its_root),
            Refusal::Migration(NOT_AUTHENTIC),
        )?;
        let in_range = !CpuSvn(key.cpusvn).is_beyond(CpuSvn(key.arrived_at));
        require(in_range, Refusal::Migration(PEER_CPUSVN))
    }

    /// Adds `key` last, unless the fleet has it.
    pub(super) fn inherit(&mut self, key: &Inherited) -> Result<(), Refusal> {
        self.check(key)?;
        if let Some(known) = self.inherited.iter().find(|known| known.coincides(key)) {
            return require(known.equals(key), Refusal::Migration(NAME_TAKEN));
        }
        require(self.inherited.len() < MAX_INHERITED, Refusal::NoMemory)?;
        self.inherited.push(key.clone());
        Ok(())
    }

    /// The keys of the subjects in turn, oldest first. Hashing waits until there is a key to look at.
    fn about<const N: usize>(
        &self,
        subjects: impl FnOnce() -> [[u8; 32]; N],
    ) -> impl DoubleEndedIterator<Item = &Inherited> {
        let subjects = (!self.inherited.is_empty())
            .then(subjects)
            .into_iter()
            .flatten();
        subjects.flat_map(|subject| {
            self.inherited
                .iter()
                .filter(move |key| key.subject == subject)
        })
    }

    fn about_identity(&self, enclave: &ReportBody) -> impl DoubleEndedIterator<Item = &Inherited> {
        self.about(move || {
            let [build, maker] = identities(enclave);
            [maker, build]
        })
    }

    /// The CPUSVN that `enclave` brought. It sees that until another root becomes current.
    pub(super) fn brought_by(&self, enclave: &ReportBody) -> Option<CpuSvn> {
        let latest = self
            .about_identity(enclave)
            .rfind(|key| key.arrived_at == self.current().cpusvn);
        latest.map(|key| CpuSvn(key.cpusvn))
    }

    /// The CPUSVN that stands for `asked` where no inherited key covers a request. So a later ISVSVN
    /// can seal under another machine's label, and a sibling keeps its `MRENCLAVE` key.
    pub(super) fn stand_in(&self, enclave: &ReportBody, asked: CpuSvn) -> CpuSvn {
        let is_own = |root: &Root| root.info.generation > 0 && root.name().label() == asked.label();
        let first = self
            .about_identity(enclave)
            .find(|key| key.cpusvn == asked.0);
        (first.filter(|_| !self.roots.iter().any(is_own)))
            .map_or(asked, |key| CpuSvn(key.arrived_at))
    }

    pub(super) fn inherited_secrets(&self, scope: &Scope, details: &Details) -> Option<SvnSecrets> {
        let key = self.about(|| [scope.digest()]).rfind(|key| {
            key.cpusvn == scope.cpusvn
                && key.isv.covers(details.isvsvn)
                && key.config.covers(details.configsvn)
        })?;
        Some(SvnSecrets::under(&key.isv, &key.config, details))
    }
}
