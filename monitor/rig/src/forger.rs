//! The other end of a session, played by the test. It knows the secret, so it can make any message
//! authentic, as a key service could, or other firmware that the policy names.

use super::service::{SHARE, unlock};
use crate::moving::*;
use crate::*;
use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use hkdf::Hkdf;
use hkdf::hmac::{Hmac, Mac};
use nestedsgx_abi::protocol::migration::feature::NEEDS_SHARE;
use nestedsgx_attest_core::key_service::{point, sender_for};
use nestedsgx_attest_core::report_data::Purpose;
use nestedsgx_monitor::keys::SecureProcessor;
use p384::{PublicKey, SecretKey};
use sha2::Sha256;
use std::sync::LazyLock;
use zerocopy::Immutable;

/// The size of the header of a message with roots.
pub const ROOTS_HEADER: usize = 64;

#[derive(Clone, Copy)]
pub struct Forger([u8; 32]);

impl Forger {
    /// Takes a side that has just been opened as far as `VERIFIED`, with a hello that `change` alters.
    pub fn meet(side: &Side, change: impl FnOnce(&mut Hello)) -> Result<Self, u32> {
        static KEY: LazyLock<(SecretKey, PublicKey)> = LazyLock::new(|| {
            let key = SecretKey::from_slice(&[0x21; 48]).unwrap();
            (key.clone(), key.public_key())
        });
        let (theirs, sender) = (side.hello, sender_for(side.hello.role));
        let mut ours = Hello {
            role: sender.unwrap_or(role::DESTINATION),
            key: point(&KEY.1),
            ..theirs
        };
        change(&mut ours);
        let hellos = match sender {
            Some(_) => [ours, theirs],
            None => [theirs, ours],
        };
        if !matches!(theirs.role, role::BACKUP | role::ESCROW) {
            side.step::<()>(step::ATTEST, &ours)?;
        }
        let mut forger = Self::new(hellos[0].as_bytes(), &[]);
        if matches!(theirs.role, role::SOURCE | role::DESTINATION) {
            let data = Purpose::Migration.report_data([ours, theirs].as_bytes());
            let mut table = [0; MAX_CERTIFICATES];
            let report = side.rig.vcpu().report(&data, Some(&mut table)).unwrap();
            match side.verify(&[report.as_bytes(), &table].concat()) {
                OK => {}
                status => return Err(status),
            }
            let public = PublicKey::from_sec1_bytes(&theirs.key).unwrap();
            let shared = p384::ecdh::diffie_hellman(KEY.0.to_nonzero_scalar(), public.as_affine());
            forger = Self::new(hellos.as_bytes(), shared.raw_secret_bytes());
        }
        if theirs.features() & NEEDS_SHARE != 0 {
            unlock(side, SHARE);
            forger = Self::new(&forger.0, &[SHARE; 32]);
        }
        Ok(forger)
    }

    fn new(transcript: &[u8], exchanged: &[u8]) -> Self {
        let (key, _) = Hkdf::<Sha256>::extract(Some(transcript), exchanged);
        Self(key.into())
    }

    pub fn derive(&self, purpose: &[u8; 8], index: u64) -> Self {
        let (hkdf, mut key) = (Hkdf::<Sha256>::from_prk(&self.0).unwrap(), [0; 32]);
        (hkdf.expand_multi_info(&[purpose, index.as_bytes()], &mut key)).unwrap();
        Self(key)
    }

    pub fn secret(&self) -> [u8; 32] {
        self.0
    }

    /// The secret of the descriptions and pages of the session's enclave with this index.
    pub fn of_enclave(&self, index: u64) -> Self {
        self.derive(b"enclave ", index)
    }

    /// Fills in the MAC at the message's end.
    pub fn sign<T: FromBytes + IntoBytes + Immutable>(
        &self,
        purpose: &[u8; 8],
        mut message: T,
    ) -> T {
        let (body, mac) = message.as_mut_bytes().split_last_chunk_mut().unwrap();
        let hmac = <Hmac<Sha256> as Mac>::new_from_slice(&self.derive(purpose, 0).0).unwrap();
        *mac = hmac.chain_update(body).finalize().into_bytes().into();
        message
    }

    fn cipher(&self, purpose: &[u8; 8]) -> Aes256Gcm {
        Aes256Gcm::new(&self.derive(purpose, 0).0.into())
    }

    /// Seals a page in the form and the version that `op.flags` gives.
    pub fn seal(&self, mut op: PageOp, mut bytes: [u8; 4096]) -> Copy {
        let number = op.offset / PAGE_SIZE;
        let version = match op.flags & form::FINAL {
            0 => op.flags >> form::VERSION_SHIFT,
            _ => number,
        };
        let bits = (op.flags & (form::FINAL | form::ZERO | form::CLEAR)) as u32;
        let nonce = [version.as_bytes(), bits.as_bytes()].concat();
        let mut label = [b"NSGXpg01", number.as_bytes()].concat();
        let encrypted = match (op.flags & form::ZERO, op.flags & form::CLEAR) {
            (0, 0) => &mut bytes[..],
            (0, _) => {
                label.extend(bytes);
                &mut []
            }
            _ => &mut [],
        };
        let cipher = self.cipher(b"page key");
        let tag = cipher.encrypt_in_place_detached(nonce[..].into(), &label, encrypted);
        op.tag = tag.unwrap().into();
        Copy { op, bytes }
    }

    /// Decrypts what `GIVE_ROOTS` wrote.
    pub fn open_keys(&self, keys: &mut [u8]) {
        let (header, records) = keys.split_at_mut(ROOTS_HEADER);
        let (tag, nonce) = (header[..16].into(), header[48..60].into());
        let cipher = self.cipher(b"sealkeys");
        (cipher.decrypt_in_place_detached(nonce, &header[16..], records, tag)).unwrap();
    }

    pub fn seal_keys(&self, keys: &mut [u8]) {
        let (header, records) = keys.split_at_mut(ROOTS_HEADER);
        let cipher = self.cipher(b"sealkeys");
        let tag = cipher.encrypt_in_place_detached(header[48..60].into(), &header[16..], records);
        header[..16].copy_from_slice(&tag.unwrap());
    }
}
