//! The derivation of keys that outlive the VM. Sealed data depends on every byte of it, so it
//! never changes.
//!
//! ```text
//! root(CPUSVN) -> scope -+-> ISVSVN tree ----> leaf -+-> key
//!                        +-> CONFIGSVN tree -> leaf -+
//! ```
//!
//! The trees let one monitor hand another exactly what an enclave can derive: at most 16 nodes of
//! each cover the versions up to its own, and none of them leads to a later version, to another
//! identity, or across the debug attribute.

use nestedsgx_abi::sgx::Attributes;
use zerocopy::{Immutable, IntoBytes};
use zeroize::Zeroizing;

use super::expand;

/// Who may have a key. Fields that the key name or policy leaves out are zero.
#[derive(IntoBytes, Immutable)]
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

pub(super) fn key(root: &[u8; 32], scope: &Scope, details: &Details) -> Zeroizing<[u8; 16]> {
    let scope = expand(root, &[b"NestedSGX scope", scope.as_bytes()]);
    let isv = leaf(expand(&scope, &[b"isvsvn"]), details.isvsvn);
    let config = leaf(expand(&scope, &[b"configsvn"]), details.configsvn);
    expand(&isv, &[b"key", &*config, details.as_bytes()])
}

/// Walks down from the top of a tree by the bits of `version`, the highest first.
fn leaf(top: Zeroizing<[u8; 32]>, version: u16) -> Zeroizing<[u8; 32]> {
    (0..u16::BITS).rev().fold(top, |node, bit| {
        expand(&node, &[&[(version >> bit) as u8 & 1]])
    })
}
