//! The sealed form of a page: AES-256-GCM, under a key that belongs to one enclave.
//!
//! The nonce is the page's version, which a counter gives out once. The associated data is the
//! format's name and the page's number. The EPCM keeps the version of each evicted page, so only
//! the latest copy opens, and only at its own address. The type and permissions never leave the
//! monitor, and so can change while the page is out.

use super::PageBytes;
use crate::Refusal;
use crate::error::require;
use crate::memory::epcm::MAX_VERSION;
use crate::platform::Platform;
use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::sgx::ErrorCode;
use zerocopy::transmute;
use zeroize::Zeroizing;

const FORMAT: u64 = u64::from_le_bytes(*b"NSGXpg01");

pub(crate) struct PageSealer {
    /// Random, and chosen when it is first needed.
    key: Zeroizing<[u8; 32]>,
    keyed: bool,
    last_version: u64,
}

/// The key, expanded for one batch.
pub(crate) struct Cipher(Aes256Gcm);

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
        Ok(Cipher(Aes256Gcm::new((&*self.key).into())))
    }

    /// Encrypts in place. Returns the version and the tag. The version is spent even if the
    /// caller then fails.
    pub fn seal(
        &mut self,
        cipher: &Cipher,
        number: u64,
        content: &mut PageBytes,
    ) -> Result<(u64, [u8; 16]), Refusal> {
        require(self.last_version < MAX_VERSION, Refusal::InvalidRequest)?;
        self.last_version += 1;
        let (nonce, associated) = binding(number, self.last_version);
        let tag = (cipher.0)
            .encrypt_in_place_detached(&nonce.into(), &associated, content)
            .map_err(|_| Refusal::InvalidRequest)?;
        Ok((self.last_version, tag.into()))
    }
}

impl Cipher {
    pub fn open(
        &self,
        number: u64,
        version: u64,
        content: &mut PageBytes,
        tag: [u8; 16],
    ) -> Result<(), ErrorCode> {
        let (nonce, associated) = binding(number, version);
        self.0
            .decrypt_in_place_detached(&nonce.into(), &associated, content, &tag.into())
            .map_err(|_| ErrorCode::MacCompareFail)
    }
}

fn binding(number: u64, version: u64) -> ([u8; 12], [u8; 16]) {
    let nonce = [version as u32, (version >> 32) as u32, 0];
    (transmute!(nonce), transmute!([FORMAT, number]))
}
