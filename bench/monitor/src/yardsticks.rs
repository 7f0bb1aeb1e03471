//! What other libraries take for a batch of pages, in seconds. They work from one buffer into another,
//! or in place where that is all they offer, and do none of the monitor's other work.

use crate::seconds;
use openssl::cipher::Cipher;
use openssl::cipher_ctx::CipherCtx;
use openssl::error::ErrorStack;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use std::hint::black_box;

const KEY: [u8; 32] = [7; 32];
const LABEL: [u8; 16] = [1; 16];

pub fn openssl_sha256(bytes: &[u8]) -> f64 {
    seconds(|| _ = black_box(openssl::sha::sha256(bytes)))
}

/// Seals `clear` into `sealed`, then opens it again.
pub fn openssl_gcm(clear: &mut [u8], sealed: &mut [u8]) -> Result<[f64; 2], ErrorStack> {
    let mut tags = vec![[0; 16]; clear.len() / 4096];
    let mut context = CipherCtx::new()?;
    let start = std::time::Instant::now();
    context.encrypt_init(Some(Cipher::aes_256_gcm()), Some(&KEY), None)?;
    for ((from, to), tag) in clear
        .chunks(4096)
        .zip(sealed.chunks_mut(4096))
        .zip(&mut tags)
    {
        context.encrypt_init(None, None, Some(&[0; 12]))?;
        context.cipher_update(&LABEL, None)?;
        context.cipher_update(from, Some(to))?;
        context.cipher_final(&mut [])?;
        context.tag(tag)?;
    }
    let sealing = start.elapsed();
    context.decrypt_init(Some(Cipher::aes_256_gcm()), Some(&KEY), None)?;
    for ((from, to), tag) in sealed.chunks(4096).zip(clear.chunks_mut(4096)).zip(&tags) {
        context.decrypt_init(None, None, Some(&[0; 12]))?;
        context.cipher_update(&LABEL, None)?;
        context.cipher_update(from, Some(to))?;
        context.set_tag(tag)?;
        context.cipher_final(&mut [])?;
    }
    Ok([sealing, start.elapsed() - sealing].map(|time| time.as_secs_f64()))
}

pub fn ring_gcm(pages: &mut [u8]) -> f64 {
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &KEY).expect("32 bytes"));
    seconds(|| {
        for page in pages.chunks_mut(4096) {
            let nonce = Nonce::assume_unique_for_key([0; 12]);
            let tag = key.seal_in_place_separate_tag(nonce, Aad::from(LABEL), page);
            black_box(tag.expect("a page is short").as_ref());
        }
    })
}
