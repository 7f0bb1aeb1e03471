//! The derivation of keys that outlive the VM. Sealed data depends on every byte of it, so it
//! never changes.
//!
//! ```text
//! root(CPUSVN) -> scope -+-> ISVSVN tree ----> secret -+-> key
//!                        +-> CONFIGSVN tree -> secret -+
//! ```
//!
//! The trees are there for the keys of format version 1, which are some of their nodes.

use core::ops::RangeInclusive;

use nestedsgx_abi::sgx::Attributes;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, Immutable, IntoBytes};
use zeroize::{Zeroize, Zeroizing};

use super::expand;

/// Who may have a key. Fields that the key name or policy leaves out are zero.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Scope {
    pub cpusvn: [u8; 16],
    pub keyname: u16,
    pub keypolicy: u16,
    pub debug: u16,
    pub isvprodid: u16,
    pub mrenclave: [u8; 32],
    pub mrsigner: [u8; 32],
    pub isvfamilyid: [u8; 16],
    pub isvextprodid: [u8; 16],
    pub configid: [u8; 64],
}

/// Which of a scope's keys.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Details {
    pub attributes: Attributes,
    pub attributemask: Attributes,
    pub keyid: [u8; 32],
    pub miscselect: u32,
    pub miscmask: u32,
    pub isvsvn: u16,
    pub configsvn: u16,
    pub reserved: u32,
}

impl Scope {
    pub fn svn_secrets(&self, root: &[u8; 32], details: &Details) -> SvnSecrets {
        let scope = expand(root, &[b"NestedSGX scope", self.as_bytes()]);
        let top = |name: &[u8]| Node {
            first: 0,
            depth: 0,
            value: *expand(&scope, &[name]),
        };
        SvnSecrets::under(&top(b"isvsvn"), &top(b"configsvn"), details)
    }

    /// Names the scope, whatever its CPUSVN.
    pub fn digest(&self) -> [u8; 32] {
        let identity = &self.as_bytes()[self.cpusvn.len()..];
        let digest = Sha256::new_with_prefix(b"scope").chain_update(identity);
        digest.finalize().into()
    }
}

/// The secret of all the versions that share their highest `depth` bits with `first`.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Node {
    first: u16,
    depth: u16,
    value: [u8; 32],
}

impl Node {
    pub fn range(&self) -> RangeInclusive<u16> {
        let free_bits = u16::MAX.checked_shr(self.depth.into()).unwrap_or(0);
        self.first..=self.first | free_bits
    }

    pub fn covers(&self, version: u16) -> bool {
        self.range().contains(&version)
    }

    /// The half in which `version` lies, or `None` if the node has one version.
    fn towards(&self, version: u16) -> Option<Self> {
        let bit = version & 0x8000u16.checked_shr(self.depth.into())?;
        Some(Self {
            first: self.first | bit,
            depth: self.depth + 1,
            value: *expand(&self.value, &[&[u8::from(bit != 0)]]),
        })
    }

    fn descend(&self, version: u16) -> Self {
        let mut node = self.clone();
        while let Some(child) = node.towards(version) {
            node = child;
        }
        node
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.value.zeroize();
    }
}

/// The secrets of one ISVSVN and one CONFIGSVN.
#[derive(Clone)]
pub(super) struct SvnSecrets {
    isv: Node,
    config: Node,
}

impl SvnSecrets {
    /// `isv` and `config` must cover the versions in `details`.
    pub fn under(isv: &Node, config: &Node, details: &Details) -> Self {
        Self {
            isv: isv.descend(details.isvsvn),
            config: config.descend(details.configsvn),
        }
    }

    pub fn key(&self, details: &Details) -> Zeroizing<[u8; 16]> {
        expand(
            &self.isv.value,
            &[b"key", &self.config.value, details.as_bytes()],
        )
    }
}
