//! What comes from the chip's fused secret. Data sealed in the simulator depends on it, so the
//! labels here never change.

use hkdf::Hkdf;
use p384::ecdsa::SigningKey;
use sha2::Sha384;

use crate::Tcb;

/// HKDF-SHA-384 over the concatenation of `context`.
pub(crate) fn derive<const N: usize>(secret: &[u8], context: &[&[u8]]) -> [u8; N] {
    let mut output = [0; N];
    Hkdf::<Sha384>::new(Some(b"snp-sim"), secret)
        .expand_multi_info(context, &mut output)
        .expect("no caller asks for more than 64 bytes");
    output
}

pub(crate) fn id(chip: &[u8; 32]) -> [u8; 64] {
    derive(chip, &[b"chip id"])
}

/// The secret behind the VCEK, and behind derived keys, at one TCB.
pub(crate) fn versioned_secret(chip: &[u8; 32], tcb: Tcb) -> [u8; 48] {
    derive(chip, &[b"versioned secret", &tcb.to_bytes()])
}

pub(crate) fn vcek(chip: &[u8; 32], tcb: Tcb) -> SigningKey {
    let scalar: [u8; 48] = derive(&versioned_secret(chip, tcb), &[b"vcek"]);
    SigningKey::from_slice(&scalar).expect("all but 2^-194 of the values are P-384 scalars")
}
