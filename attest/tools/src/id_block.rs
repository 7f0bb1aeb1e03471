//! The ID block and its authentication page (SNP firmware ABI 56860, `SNP_LAUNCH_FINISH`).

use core::mem::offset_of;

use anyhow::{Result, anyhow};
use nestedsgx_abi::snp_report::{self, ECDSA_P384_SHA384};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use sha2::{Digest, Sha384};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::firmware::Launch;

const CURVE_P384: u32 = 2;

/// What the signer says of a firmware release. Releases with the same IDs share sealed data,
/// from lower SVNs to higher.
#[derive(Clone, Copy, Debug, Default)]
pub struct Release {
    pub family_id: [u8; 16],
    pub image_id: [u8; 16],
    pub svn: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct IdBlock {
    measurement: [u8; 48],
    family_id: [u8; 16],
    image_id: [u8; 16],
    version: u32,
    guest_svn: u32,
    policy: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PublicKey {
    curve: u32,
    x: [u8; 72],
    y: [u8; 72],
    reserved: [u8; 880],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Authentication {
    id_key_algorithm: u32,
    author_key_algorithm: u32,
    reserved: [u8; 56],
    id_block_signature: snp_report::Signature,
    id_key: PublicKey,
    reserved_after_id_key: [u8; 60],
    id_key_signature: snp_report::Signature,
    /// Other tools sign the ID key with this one. We leave it out.
    author_key: PublicKey,
    rest: [u8; 892],
}

const _: () = assert!(size_of::<IdBlock>() == 96 && size_of::<Authentication>() == 4096);
const _: () = assert!(offset_of!(Authentication, id_key) == 0x240);
const _: () = assert!(offset_of!(Authentication, author_key) == 0x880);

/// What a signed ID block says. Only the AMD-SP checks its signature.
pub struct Signed {
    pub launch: Launch,
    pub release: Release,
    /// The digest of the ID key.
    pub id_key: [u8; 48],
    /// The digest of the author key, which then stands in for the ID key in derived keys.
    pub author_key: Option<[u8; 48]>,
}

impl Signed {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let parts = IdBlock::read_from_prefix(file).ok();
        let parts = parts
            .and_then(|(block, page)| Some((block, Authentication::read_from_bytes(page).ok()?)));
        let (block, page) = parts.ok_or_else(|| {
            let needed = size_of::<IdBlock>() + size_of::<Authentication>();
            let found = file.len();
            anyhow!("--id-block needs a signed ID block of {needed} bytes, and this has {found}")
        })?;
        let digest = |key: &PublicKey| Sha384::digest(key.as_bytes()).into();
        Ok(Self {
            launch: Launch {
                measurement: block.measurement,
                guest_policy: block.policy,
            },
            release: Release {
                family_id: block.family_id,
                image_id: block.image_id,
                svn: block.guest_svn,
            },
            id_key: digest(&page.id_key),
            author_key: (page.author_key_algorithm != 0).then(|| digest(&page.author_key)),
        })
    }
}

fn little_endian(big_endian: &[u8]) -> [u8; 72] {
    let mut number = [0; 72];
    number[..big_endian.len()].copy_from_slice(big_endian);
    number[..big_endian.len()].reverse();
    number
}

fn public_key(key: &VerifyingKey) -> PublicKey {
    let point = key.to_encoded_point(false);
    let (x, y) = point.as_bytes()[1..].split_at(48);
    PublicKey {
        curve: CURVE_P384,
        x: little_endian(x),
        y: little_endian(y),
        ..PublicKey::new_zeroed()
    }
}

/// The `ID_KEY_DIGEST` in the reports of the machines whose ID block `key` signed.
pub fn key_digest(key: &VerifyingKey) -> [u8; 48] {
    Sha384::digest(public_key(key).as_bytes()).into()
}

/// The same digest, of a key as an IGVM file holds it.
pub fn coordinates_digest(curve: u32, x: [u8; 72], y: [u8; 72]) -> [u8; 48] {
    let reserved = [0; 880];
    Sha384::digest(
        PublicKey {
            curve,
            x,
            y,
            reserved,
        }
        .as_bytes(),
    )
    .into()
}

/// The 96-byte ID block followed by the 4,096-byte authentication page.
pub fn sign(launch: &Launch, release: &Release, key: &SigningKey) -> Vec<u8> {
    let block = IdBlock {
        measurement: launch.measurement,
        family_id: release.family_id,
        image_id: release.image_id,
        version: 1,
        guest_svn: release.svn,
        policy: launch.guest_policy,
    };
    let signature: Signature = key.sign(block.as_bytes());
    let (r, s) = signature.split_bytes();
    let mut page = Authentication::new_zeroed();
    page.id_key_algorithm = ECDSA_P384_SHA384;
    page.id_block_signature.r = little_endian(&r);
    page.id_block_signature.s = little_endian(&s);
    page.id_key = public_key(key.verifying_key());
    [block.as_bytes(), page.as_bytes()].concat()
}
