//! The authority that signs the TLS certificates of a fleet's agents.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_DAYS: u32 = 30 * 365;

/// A certificate and its private key, in PEM.
pub struct Certified {
    pub certificate: String,
    pub key: String,
}

fn parameters(name: &str, addresses: &[String], days: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(addresses)?;
    parameters.distinguished_name = DistinguishedName::new();
    (parameters.distinguished_name).push(DnType::CommonName, name);
    // A guest's clock may be behind ours.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

/// Existing certificates name their issuer by this, so its name must never change.
fn authority_parameters() -> Result<CertificateParams> {
    let mut parameters = parameters("NestedSGX agents", &[], AUTHORITY_DAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(parameters)
}

pub fn create() -> Result<Certified> {
    let key = KeyPair::generate()?;
    Ok(Certified {
        certificate: authority_parameters()?.self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

/// The key, if the certificate is for it.
fn signing_key(pair: &Certified) -> Result<KeyPair> {
    let key = KeyPair::from_pem(&pair.key).context("the private key is not whole PEM")?;
    let certificate = pem::parse(&pair.certificate).context("the certificate is not whole PEM")?;
    let public = key.der_bytes();
    ensure!(
        (certificate.contents().windows(public.len())).any(|part| part == public),
        "the certificate is for another key"
    );
    Ok(key)
}

/// Makes a key, and certifies it for these IP addresses and DNS names.
pub fn issue(
    authority: &Certified,
    name: &str,
    addresses: &[String],
    days: u32,
) -> Result<Certified> {
    let issuer = Issuer::new(authority_parameters()?, signing_key(authority)?);
    let mut parameters = parameters(name, addresses, days)?;
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    Ok(Certified {
        certificate: parameters.signed_by(&key, &issuer)?.pem(),
        key: key.serialize_pem(),
    })
}
