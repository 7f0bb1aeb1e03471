//! The sealed form of a page, for paging and migration alike: AES-256-GCM, under a key that
//! belongs to one enclave.
//!
//! The nonce is the page's version, which a counter gives out once. The associated data is the
//! format's name and the page's number. The EPCM keeps the version of each page that is out, so
//! only the latest copy opens, and only at its own address. The type and permissions stay in the
//! EPCM too, and so can change while the page is out.

use super::PageBytes;
use crate::Refusal;
use crate::error::require;
use crate::memory::epcm::MAX_VERSION;
use crate::platform::Platform;
use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::protocol::migration::form::{FINAL, ZERO};
use nestedsgx_abi::sgx::ErrorCode;
use zerocopy::transmute;
use zeroize::Zeroizing;

const FORMAT: u64 = u64::from_le_bytes(*b"NSGXpg01");

/// Never 0. The version is spent even if the caller then fails.
pub(crate) fn next_version(last: &mut u64) -> Result<u64, Refusal> {
    require(*last < MAX_VERSION, Refusal::InvalidRequest)?;
    *last += 1;
    Ok(*last)
}

/// An enclave's own key, for the pages that this machine evicts. It never leaves the monitor.
pub(crate) struct PageSealer {
    /// Random, and chosen when it is first needed.
    key: Zeroizing<[u8; 32]>,
    keyed: bool,
    pub last_version: u64,
}

impl PageSealer {
    pub fn new() -> Self {
        Self {
            key: Zeroizing::default(),
            keyed: false,
            last_version: 0,
        }
    }

    pub fn cipher(&mut self, platform: &impl Platform) -> Result<Cipher, Refusal> {
        if !self.keyed {
            platform.random(self.key.as_mut())?;
            self.keyed = true;
        }
        Ok(Cipher::new(&self.key))
    }
}

/// Which content a ciphertext must have.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    number: u64,
    version: u64,
    /// Part of the nonce, so that each form has nonces of its own.
    form: u64,
}

impl Binding {
    pub const fn of_evicted(number: u64, version: u64) -> Self {
        Self::of_copy(number, version, 0)
    }

    pub const fn of_copy(number: u64, version: u64, form: u64) -> Self {
        Self {
            number,
            version: if form & FINAL == 0 { version } else { number },
            form: form & (FINAL | ZERO),
        }
    }

    /// The nonce, the associated data, and the part of the page that is encrypted.
    fn parts(self, content: &mut PageBytes) -> ([u8; 12], [u8; 16], &mut [u8]) {
        let nonce = [
            self.version as u32,
            (self.version >> 32) as u32,
            self.form as u32,
        ];
        let length = if self.form & ZERO == 0 {
            content.len()
        } else {
            0
        };
        (
            transmute!(nonce),
            transmute!([FORMAT, self.number]),
            &mut content[..length],
        )
    }
}

/// A key, expanded for one batch.
pub(crate) struct Cipher(Aes256Gcm);

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(Aes256Gcm::new(key.into()))
    }

    /// Encrypts in place, and returns the tag.
    pub fn seal(&self, binding: Binding, content: &mut PageBytes) -> Result<[u8; 16], Refusal> {
        let (nonce, associated, bytes) = binding.parts(content);
        let tag = self
            .0
            .encrypt_in_place_detached(&nonce.into(), &associated, bytes);
        tag.map(Into::into).or(Err(Refusal::InvalidRequest))
    }

    pub fn open(
        &self,
        binding: Binding,
        content: &mut PageBytes,
        tag: [u8; 16],
    ) -> Result<(), ErrorCode> {
        let (nonce, associated, bytes) = binding.parts(content);
        (self
            .0
            .decrypt_in_place_detached(&nonce.into(), &associated, bytes, &tag.into()))
        .or(Err(ErrorCode::MacCompareFail))
    }
}
