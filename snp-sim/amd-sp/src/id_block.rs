//! The ID block and its authentication page, as `SNP_LAUNCH_FINISH` checks them.

use p384::ecdsa::{Signature, VerifyingKey, signature::Verifier};
use p384::{EncodedPoint, FieldBytes};
use sha2::{Digest, Sha384};

use crate::{Launch, PAGE_SIZE, field};

const BLOCK_SIZE: usize = 0x60;
pub(crate) const FILE_SIZE: usize = BLOCK_SIZE + PAGE_SIZE;
const KEY_SIZE: usize = 0x404;
const ECDSA_P384_SHA384: u32 = 1;
const CURVE_P384: u32 = 2;

/// What the guest context keeps of an ID block.
pub(crate) struct Identity {
    pub family_id: [u8; 16],
    pub image_id: [u8; 16],
    pub guest_svn: u32,
    pub id_key_digest: Option<[u8; 48]>,
    pub author_key_digest: Option<[u8; 48]>,
}

impl Identity {
    pub const NONE: Self = Self {
        family_id: [0; 16],
        image_id: [0; 16],
        guest_svn: 0,
        id_key_digest: None,
        author_key_digest: None,
    };
}

/// The host sets `AUTH_KEY_EN` when the page names an algorithm for the author key.
pub(crate) fn check(file: &[u8], launch: &Launch) -> Result<Identity, &'static str> {
    if file.len() != FILE_SIZE {
        return Err("it has the wrong size");
    }
    let (block, auth) = file.split_at(BLOCK_SIZE);
    if u32::from_le_bytes(field(block, 0x50)) != 1 {
        return Err("its version is not 1");
    }
    if field(block, 0) != launch.measurement {
        return Err("it was signed for another launch measurement (BAD_MEASUREMENT)");
    }
    if u64::from_le_bytes(field(block, 0x58)) != launch.policy {
        return Err("it was signed for another guest policy (POLICY_FAILURE)");
    }

    let id_key = &auth[0x240..][..KEY_SIZE];
    verify(field(auth, 0), id_key, &auth[0x40..], block)
        .ok_or("the ID key did not sign it (BAD_SIGNATURE)")?;
    let author_key = (field(auth, 4) != [0; 4]).then_some(&auth[0x880..][..KEY_SIZE]);
    if let Some(author_key) = author_key {
        verify(field(auth, 4), author_key, &auth[0x680..], id_key)
            .ok_or("the author key did not sign the ID key (BAD_SIGNATURE)")?;
    }

    Ok(Identity {
        family_id: field(block, 0x30),
        image_id: field(block, 0x40),
        guest_svn: u32::from_le_bytes(field(block, 0x54)),
        id_key_digest: Some(Sha384::digest(id_key).into()),
        author_key_digest: author_key.map(|key| Sha384::digest(key).into()),
    })
}

fn verify(algorithm: [u8; 4], key: &[u8], signature: &[u8], message: &[u8]) -> Option<()> {
    if algorithm != ECDSA_P384_SHA384.to_le_bytes() || field(key, 0) != CURVE_P384.to_le_bytes() {
        return None;
    }
    let point = EncodedPoint::from_affine_coordinates(&number(key, 4)?, &number(key, 0x4c)?, false);
    let signature = Signature::from_scalars(number(signature, 0)?, number(signature, 0x48)?);
    let key = VerifyingKey::from_encoded_point(&point).ok()?;
    key.verify(message, &signature.ok()?).ok()
}

/// The firmware's numbers are little-endian and zero-extended to 72 bytes.
fn number(bytes: &[u8], offset: usize) -> Option<FieldBytes> {
    let mut value: [u8; 48] = field(bytes, offset);
    value.reverse();
    (field(bytes, offset + 48) == [0; 24]).then(|| value.into())
}
