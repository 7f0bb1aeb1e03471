//! A key service, played by the test.

use crate::moving::*;
use crate::*;
use nestedsgx_abi::protocol::key_service::{AttestedRequest, WrappedShare};
use nestedsgx_attest_core::key_service::{self as service, Share};
use nestedsgx_attest_core::policy::{Permissions, Rule};
use p384::SecretKey;
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::pkcs8::EncodePublicKey;

pub const SERVICE: u8 = 9;
pub const SHARE: u8 = 0x51;

pub fn key(seed: u8) -> SigningKey {
    SigningKey::from_slice(&[seed; 48]).unwrap()
}

pub fn host(chip: u8) -> Host {
    let public = p384::PublicKey::from(key(SERVICE).verifying_key()).to_public_key_der();
    let rule = Rule::KeyService(public.unwrap().as_bytes().try_into().unwrap());
    Host::new(chip).with(|host| {
        host.rules.push(rule);
        host.permissions = Permissions::all();
    })
}

pub fn request_share(side: &Side) -> AttestedRequest {
    side.step(step::REQUEST_SHARE, &()).unwrap()
}

pub fn wrapped_by(signer: u8, attested: &AttestedRequest, share: u8) -> WrappedShare {
    let ephemeral = SecretKey::from_slice(&[7; 48]).unwrap();
    let mut wrapped =
        service::wrap(&attested.request, &Share::new([share; 32]), &ephemeral).unwrap();
    let signature: Signature = key(signer).sign(service::signed_part(&wrapped));
    wrapped.signature.copy_from_slice(&signature.to_bytes());
    wrapped
}

pub fn unlock(side: &Side, share: u8) {
    let wrapped = wrapped_by(SERVICE, &request_share(side), share);
    assert_eq!(side.status(step::UNLOCK, &wrapped), OK);
}
