//! The checks of `EINIT` that need nothing but the SIGSTRUCT.

use crate::error::{is_zero, require};
use nestedsgx_abi::sgx::{ErrorCode, SigStruct};
use rsa::{BigUint, Pkcs1v15Sign, RsaPublicKey};
use sha2::{Digest, Sha256};

const INTEL: u32 = 0x8086;

pub(super) fn verify(sig: &SigStruct) -> Result<(), ErrorCode> {
    let reserved: [&[u8]; 4] = [
        &sig.reserved1,
        &sig.reserved2,
        &sig.reserved3,
        &sig.reserved4,
    ];
    let well_formed = sig.header == SigStruct::HEADER
        && matches!(sig.vendor, 0 | INTEL)
        && sig.header2 == SigStruct::HEADER2
        && sig.exponent == SigStruct::EXPONENT
        && reserved.into_iter().all(is_zero);
    require(well_formed, ErrorCode::InvalidSigStruct)?;

    let modulus = BigUint::from_bytes_le(&sig.modulus);
    let [head, body] = sig.signed_parts();
    let digest = Sha256::new_with_prefix(head).chain_update(body).finalize();
    let mut big_endian = sig.signature;
    big_endian.reverse();
    RsaPublicKey::new(modulus.clone(), SigStruct::EXPONENT.into())
        .and_then(|key| key.verify(Pkcs1v15Sign::new::<Sha256>(), &digest, &big_endian))
        .map_err(|_| ErrorCode::InvalidSignature)?;

    // Intel's processors verify with these two quotients, and so refuse wrong ones. The modulus
    // is not zero: it has just verified a signature.
    let signature = BigUint::from_bytes_le(&sig.signature);
    let square = &signature * &signature;
    let q1 = &square / &modulus;
    let q2 = square % &modulus * signature / modulus;
    let right = q1 == BigUint::from_bytes_le(&sig.q1) && q2 == BigUint::from_bytes_le(&sig.q2);
    require(right, ErrorCode::InvalidSignature)
}
