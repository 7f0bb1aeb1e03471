//! The checks of `EINIT` that need nothing but the SIGSTRUCT.

use crate::error::{is_zero, require};
use nestedsgx_abi::sgx::{ErrorCode, SigStruct};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use rsa::BigUint;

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

    let [n, big_endian] = [sig.modulus, sig.signature].map(|mut number| {
        number.reverse();
        number
    });
    let e = [SigStruct::EXPONENT as u8];
    let key = RsaPublicKeyComponents {
        n: &n[..],
        e: &e[..],
    };
    key.verify(
        &RSA_PKCS1_2048_8192_SHA256,
        &sig.signed_parts().concat(),
        &big_endian,
    )
    .map_err(|_| ErrorCode::InvalidSignature)?;

    // Intel's processors verify with these two quotients, and so refuse wrong ones. The modulus
    // is not zero: it has just verified a signature.
    let modulus = BigUint::from_bytes_le(&sig.modulus);
    let signature = BigUint::from_bytes_le(&sig.signature);
    let square = &signature * &signature;
    let q1 = &square / &modulus;
    let q2 = square % &modulus * signature / modulus;
    let right = q1 == BigUint::from_bytes_le(&sig.q1) && q2 == BigUint::from_bytes_le(&sig.q2);
    require(right, ErrorCode::InvalidSignature)
}
