//! The encrypted form of a page, for paging and migration alike: AES-256-GCM, under a key that
//! belongs to one enclave.
//!
//! The nonce is the page's version, which a counter gives out once. The associated data is the
//! format's name and the page's number. The EPCM keeps the version of each page that is out, so
//! only the latest copy opens, and only at its own address. The type and permissions stay in the
//! EPCM too, and so can change while the page is out.
//!
//! A zero page can be a tag alone, and one that needs integrity only is associated data itself. The
//! form is part of the nonce, so a tag holds in one form only.

use super::PageBytes;
use crate::Refusal;
use crate::error::{is_zero, require};
use crate::memory::epcm::{MAX_VERSION, Page};
use crate::platform::Platform;
use core::mem::offset_of;
use nestedsgx_abi::protocol::migration::form::{CLEAR, FINAL, ZERO};
use nestedsgx_abi::sgx::ErrorCode;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};
use zeroize::Zeroizing;

const FORMAT: u64 = u64::from_le_bytes(*b"NSGXpg01");

/// Never 0. The version is spent even if the caller then fails.
pub(crate) fn next_version(last: &mut u64) -> Result<u64, Refusal> {
    require(*last < MAX_VERSION, Refusal::InvalidRequest)?;
    *last += 1;
    Ok(*last)
}

/// An enclave's own key, for the pages that this machine evicts. It never leaves the monitor.
pub(crate) struct PageKey {
    /// Random, and chosen when it is first needed.
    key: Zeroizing<[u8; 32]>,
    keyed: bool,
    pub last_version: u64,
}

impl PageKey {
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

/// The cheaper forms that a copy may take.
#[derive(Clone, Copy)]
pub(crate) struct Forms {
    pub zero: bool,
    pub clear: bool,
}

impl Forms {
    /// `page` must have been read in the same hold of the enclave's lock as `content`.
    pub fn choose(self, page: Page, content: &PageBytes) -> u64 {
        if self.zero && is_zero(content) {
            ZERO
        } else if self.clear && page.is_integrity_only() {
            CLEAR
        } else {
            0
        }
    }
}

/// Room for a page in the clear, after the associated data that every form has. It is wiped a word at a
/// time when the batch ends.
#[repr(C, align(64))]
pub(crate) struct Scratch(Zeroizing<[u64; size_of::<Labelled>() / 8]>);

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Labelled {
    /// So that the content begins a cache line.
    padding: [u64; 6],
    label: [u64; 2],
    content: PageBytes,
}

impl Scratch {
    pub fn new() -> Self {
        Self(Zeroizing::new(FromZeros::new_zeroed()))
    }

    fn labelled(&mut self) -> &mut Labelled {
        zerocopy::transmute_mut!(&mut *self.0)
    }

    pub fn content(&mut self) -> &mut PageBytes {
        &mut self.labelled().content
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
    pub const fn new(number: u64, version: u64, form: u64) -> Self {
        Self {
            number,
            version: if form & FINAL == 0 { version } else { number },
            form: form & (FINAL | ZERO | CLEAR),
        }
    }

    /// The nonce, the associated data, and the part of the page that is encrypted.
    fn parts(self, page: &mut Scratch) -> (Nonce, Aad<&[u8]>, &mut [u8]) {
        let nonce = [
            self.version as u32,
            (self.version >> 32) as u32,
            self.form as u32,
        ];
        let Labelled { label, content, .. } = page.labelled();
        *label = [FORMAT, self.number];
        let (label, content) = (size_of_val(label), content.len());
        let (associated, encrypted) = match (self.form & ZERO, self.form & CLEAR) {
            (0, 0) => (label, content),
            (0, _) => (label + content, 0),
            _ => (label, 0),
        };
        let (associated, rest) =
            page.0.as_mut_bytes()[offset_of!(Labelled, label)..].split_at_mut(associated);
        (
            Nonce::assume_unique_for_key(transmute!(nonce)),
            Aad::from(associated),
            &mut rest[..encrypted],
        )
    }
}

/// A key, expanded for one batch. `ring` encrypts pages nearly three times as fast as `aes-gcm`.
pub(crate) struct Cipher(LessSafeKey);

fn expanded(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the cipher's length"))
}

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(expanded(key))
    }

    /// Encrypts in place, and returns the tag.
    pub fn encrypt(&self, binding: Binding, page: &mut Scratch) -> Result<[u8; 16], Refusal> {
        let (nonce, associated, bytes) = binding.parts(page);
        let tag = self.0.seal_in_place_separate_tag(nonce, associated, bytes);
        (tag.ok().and_then(|tag| tag.as_ref().try_into().ok())).ok_or(Refusal::InvalidRequest)
    }

    pub fn decrypt(
        &self,
        binding: Binding,
        page: &mut Scratch,
        tag: [u8; 16],
    ) -> Result<(), ErrorCode> {
        let (nonce, associated, bytes) = binding.parts(page);
        (self
            .0
            .open_in_place_separate_tag(nonce, associated, Tag::from(tag), bytes, 0..))
        .map(drop)
        .or(Err(ErrorCode::MacCompareFail))
    }
}

impl Drop for Cipher {
    /// `ring` does not wipe a key, so another takes its place.
    fn drop(&mut self) {
        self.0 = expanded(&[0; 32]);
        core::hint::black_box(&self.0);
    }
}
