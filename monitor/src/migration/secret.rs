//! The secret that two monitors share, and what they derive from it.

use crate::Refusal;
use crate::encls::page_cipher::Cipher;
use hkdf::Hkdf;
use hkdf::hmac::{Hmac, Mac as _};
use nestedsgx_abi::protocol::migration::Mac;
use nestedsgx_abi::protocol::migration::refusal::NOT_AUTHENTIC;
use sha2::Sha256;
use sha2::digest::KeyInit;
use zerocopy::{Immutable, IntoBytes};
use zeroize::Zeroizing;

/// Each purpose is a different name of eight bytes.
pub(crate) type Purpose = &'static [u8; 8];

#[derive(Clone)]
pub(crate) struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    pub fn new(transcript: &[u8], exchanged: &[u8]) -> Self {
        let (key, _) = Hkdf::<Sha256>::extract(Some(transcript), exchanged);
        Self(Zeroizing::new(key.into()))
    }

    pub fn derive(&self, purpose: Purpose, index: u64) -> Self {
        Self(crate::keys::expand(&self.0, &[purpose, index.as_bytes()]))
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn page_cipher(&self) -> Cipher {
        Cipher::new(self.derive(b"page key", 0).bytes())
    }

    /// Over a message that ends in its [`Mac`], or is nothing else.
    fn digest<T: IntoBytes + Immutable>(&self, purpose: Purpose, message: &T) -> Hmac<Sha256> {
        let mut block = Zeroizing::new([0; 64]);
        block[..32].copy_from_slice(self.derive(purpose, 0).bytes());
        let body = const { size_of::<T>() - size_of::<Mac>() };
        <Hmac<Sha256> as KeyInit>::new((&*block).into()).chain_update(&message.as_bytes()[..body])
    }

    pub fn mac<T: IntoBytes + Immutable>(&self, purpose: Purpose, message: &T) -> Mac {
        self.digest(purpose, message).finalize().into_bytes().into()
    }

    pub fn check<T: IntoBytes + Immutable>(
        &self,
        purpose: Purpose,
        message: &T,
    ) -> Result<(), Refusal> {
        let mac = &message.as_bytes()[size_of::<T>() - size_of::<Mac>()..];
        (self.digest(purpose, message).verify_slice(mac)).or(Err(Refusal::Migration(NOT_AUTHENTIC)))
    }
}
