//! P-384 key files, as this program and OpenSSL write them.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use nestedsgx_attest::input;
use nestedsgx_attest_core::policy::PublicKey;
use p384::SecretKey;
use p384::ecdsa::{SigningKey, VerifyingKey};
use p384::elliptic_curve::rand_core::OsRng;
use p384::elliptic_curve::zeroize::Zeroizing;
use p384::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding,
};

/// Writes a new private key that only its user can read. An existing file is never replaced.
pub fn generate(path: &Path) -> Result<VerifyingKey> {
    let key = SecretKey::random(&mut OsRng);
    let pem = key.to_pkcs8_pem(LineEnding::LF)?;
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    options
        .open(path)
        .and_then(|mut file| file.write_all(pem.as_bytes()))
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(key.public_key().into())
}

/// Reads a private key: PKCS#8 or SEC1, in PEM or DER.
pub fn load_private(path: &Path) -> Result<SigningKey> {
    private(&der(path)?).with_context(|| {
        format!(
            "{} is not a P-384 private key; `nestedsgx policy keygen` makes one",
            path.display()
        )
    })
}

/// Reads a public key, or the public half of a private one.
pub fn load_public(path: &Path) -> Result<VerifyingKey> {
    let der = der(path)?;
    let from_private = || Some(*private(&der)?.verifying_key());
    let key = VerifyingKey::from_public_key_der(&der)
        .ok()
        .or_else(from_private);
    key.with_context(|| format!("{} is not a P-384 key", path.display()))
}

/// The form in which a policy holds a key.
pub fn spki(key: &VerifyingKey) -> Result<PublicKey> {
    Ok(key.to_public_key_der()?.as_bytes().try_into()?)
}

/// The form in which a public key is saved.
pub fn pem(key: &VerifyingKey) -> Result<String> {
    Ok(key.to_public_key_pem(LineEnding::LF)?)
}

fn private(der: &[u8]) -> Option<SigningKey> {
    let key = SecretKey::from_pkcs8_der(der).ok();
    key.or_else(|| SecretKey::from_sec1_der(der).ok())
        .map(SigningKey::from)
}

fn der(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let name = path.display();
    let bytes = Zeroizing::new(input::read(path).with_context(|| format!("cannot read {name}"))?);
    let blocks = pem::parse_many(&*input::text(&bytes))
        .map_err(|error| anyhow!("the PEM in {name} is damaged: {error}"))?;
    let mut keys = blocks
        .into_iter()
        .filter(|block| block.tag().ends_with("KEY"));
    match (keys.next(), keys.next()) {
        (None, _) => Ok(bytes),
        (Some(_), Some(_)) => bail!("{name} holds more than one key"),
        (Some(key), None) if key.tag().contains("ENCRYPTED") => {
            bail!("{name} is encrypted; pipe it from `openssl pkey`, and give - as the file")
        }
        (Some(key), None) => Ok(Zeroizing::new(key.into_contents())),
    }
}
