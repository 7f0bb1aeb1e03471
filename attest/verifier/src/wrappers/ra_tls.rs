//! RA-TLS certificates, which carry a quote on their own key in an extension.

use ciborium::Value;
use sha2::{Digest, Sha256, Sha384, Sha512};

use super::peer_certificate::PeerCertificate;
use super::{Binding, Bound, Opened, open_enclave};

/// TCG DICE's tagged evidence, which Gramine since 1.8, Intel's SDK and RATS-TLS write.
const TAGGED_EVIDENCE: &str = "2.23.133.5.4.9";
const QUOTE_TAG: u64 = 60000;
/// Older extensions. Gramine's is the next one's with its DER header taken for arcs.
const BARE_QUOTE: [&str; 3] = [
    "0.6.9.42.840.113741.1337.6",
    "1.2.840.113741.1337.6",
    "1.2.840.113741.1.13.1",
];
const OPEN_ENCLAVE: [&str; 4] = [
    "1.3.6.1.4.1.311.105.1",
    "1.3.6.1.4.1.311.105.2",
    "1.2.840.113556.10.1.1",
    "1.2.840.113556.10.1.2",
];

/// Opens the first certificate, which in a TLS chain is the peer's own.
pub fn open_pem(text: &str) -> Result<Opened, String> {
    let blocks = pem::parse_many(text).map_err(|error| format!("the PEM is damaged: {error}"))?;
    let first = blocks.iter().find(|block| block.tag() == "CERTIFICATE");
    open(
        first
            .ok_or("the PEM holds no whole certificate")?
            .contents(),
    )
}

pub fn open(der: &[u8]) -> Result<Opened, String> {
    let certificate = PeerCertificate::parse(der)?;
    let key = certificate.key()?;
    let find = |ids: &[&str]| certificate.extension(ids);

    let (evidence, digests) = if let Some(value) = find(&[TAGGED_EVIDENCE]) {
        tagged(value, &key).ok_or("the certificate's tagged evidence is not a quote with claims")?
    } else if let Some(quote) = find(&BARE_QUOTE) {
        (quote.to_vec(), key_digests(&key))
    } else if let Some(value) = find(&OPEN_ENCLAVE) {
        let inner =
            open_enclave::open(value).ok_or("the certificate's evidence has no header")??;
        let digests = match inner.binding {
            None => key_digests(&key),
            Some(Binding {
                bound: Bound::Claims(claims),
                digests,
            }) if is_pem_of(&claims, &key) => digests,
            Some(_) => Vec::new(),
        };
        (inner.evidence, digests)
    } else {
        return Err(
            "this certificate holds no quote, so it is not one of RA-TLS; AMD's \
                    certificates go with --certs"
                .into(),
        );
    };
    Ok(Opened {
        evidence,
        needs_quote: true,
        wrapper: Some("an RA-TLS certificate"),
        binding: Some(Binding {
            bound: Bound::Key(key),
            digests,
        }),
        ..Opened::default()
    })
}

/// Gramine and EGo hash the key's DER. Intel's SDK and Open Enclave hash its PEM as a C string.
fn key_digests(key: &[u8]) -> Vec<Vec<u8>> {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let text = pem::encode_config(&pem::Pem::new("PUBLIC KEY", key), config) + "\0";
    [key, text.as_bytes()]
        .map(|form| Sha256::digest(form).to_vec())
        .into()
}

fn is_pem_of(claims: &[u8], key: &[u8]) -> bool {
    pem::parse(claims).is_ok_and(|block| block.contents() == key)
}

fn cbor(bytes: &[u8]) -> Option<Value> {
    ciborium::de::from_reader_with_recursion_limit(bytes, 8).ok()
}

/// The quote, and the digest of its claims if they name `key`. The layout is that of the
/// Confidential Computing Consortium's "Interoperable RA-TLS".
fn tagged(value: &[u8], key: &[u8]) -> Option<(Vec<u8>, Vec<Vec<u8>>)> {
    let (QUOTE_TAG, pair) = cbor(value)?.into_tag().ok()? else {
        return None;
    };
    let [Value::Bytes(quote), Value::Bytes(claims)] = &pair.as_array()?[..] else {
        return None;
    };
    let map = cbor(claims)?.into_map().ok()?;
    let (_, entry) = map
        .iter()
        .find(|(name, _)| name.as_text() == Some("pubkey-hash"))?;
    let [Value::Integer(algorithm), Value::Bytes(hash)] =
        &cbor(entry.as_bytes()?)?.into_array().ok()?[..]
    else {
        return None;
    };
    // IANA's Named Information Hash Algorithm Registry.
    let own = match i128::from(*algorithm) {
        1 => Sha256::digest(key).to_vec(),
        7 => Sha384::digest(key).to_vec(),
        8 => Sha512::digest(key).to_vec(),
        _ => return None,
    };
    let digest = (own == *hash).then(|| Sha256::digest(claims).to_vec());
    Some((quote.clone(), digest.into_iter().collect()))
}
