//! The chip's certificate chain under the test root, in the GHCB specification's table.

use alloc::{vec, vec::Vec};

use p384::{PublicKey, pkcs8::EncodePublicKey};
use rand_chacha::{ChaCha20Rng, rand_core::SeedableRng};
use rsa::signature::{RandomizedSigner, SignatureEncoding};
use rsa::{RsaPrivateKey, pkcs1::DecodeRsaPrivateKey, pss};
use sha2::Sha384;
use x509_cert::der::asn1::{BitString, Ia5StringRef, ObjectIdentifier, OctetString};
use x509_cert::der::{self, Decode, Encode};
use x509_cert::{Certificate, TbsCertificate, ext::Extension, serial_number::SerialNumber};

use crate::{Settings, chip};

const ARK: &[u8] = include_bytes!("../test-root/ark.der");
const ASK: &[u8] = include_bytes!("../test-root/ask.der");
const ASK_SIGNING_KEY: &[u8] = include_bytes!("../test-root/ask-signing-key.der");

const VCEK_GUID: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const ASK_GUID: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;
const ARK_GUID: u128 = 0xc0b406a4_a803_4952_9743_3fb6014cd0ae;
pub(crate) const ENTRY_SIZE: usize = 24;

pub(crate) fn table(settings: &Settings, vcek: PublicKey) -> Vec<u8> {
    let vcek = vcek_certificate(settings, vcek).expect("the built-in test root is well formed");
    let entries = [(VCEK_GUID, &vcek[..]), (ASK_GUID, ASK), (ARK_GUID, ARK)];
    let mut table = vec![0; (entries.len() + 1) * ENTRY_SIZE];
    for (index, (guid, certificate)) in entries.into_iter().enumerate() {
        let entry = [
            &guid.to_be_bytes()[..],
            &(table.len() as u32).to_le_bytes(),
            &(certificate.len() as u32).to_le_bytes(),
        ];
        crate::put(&mut table, index * ENTRY_SIZE, &entry.concat());
        table.extend_from_slice(certificate);
    }
    table
}

/// Lays the certificate out as AMD's key server does (AMD publication 57230).
fn vcek_certificate(settings: &Settings, vcek: PublicKey) -> Option<Vec<u8>> {
    let ask = Certificate::from_der(ASK).ok()?;
    let tbs_certificate = TbsCertificate {
        serial_number: SerialNumber::new(&[0]).ok()?,
        issuer: ask.tbs_certificate.subject.clone(),
        subject: (r"CN=SEV-VCEK,O=snp-sim: NOT AMD\, NO PROTECTION".parse()).ok()?,
        subject_public_key_info: vcek.to_public_key_der().ok()?.decode_msg().ok()?,
        extensions: Some(extensions(settings).ok()?),
        ..ask.tbs_certificate
    };
    // A salt that follows from the chip gives the same certificate at every launch.
    let mut salt = ChaCha20Rng::from_seed(chip::derive(&settings.chip, &[b"certificate salt"]));
    let signer = RsaPrivateKey::from_pkcs1_der(ASK_SIGNING_KEY).ok()?;
    let signature = pss::SigningKey::<Sha384>::new(signer)
        .sign_with_rng(&mut salt, &tbs_certificate.to_der().ok()?);
    let certificate = Certificate {
        tbs_certificate,
        signature_algorithm: ask.signature_algorithm,
        signature: BitString::from_bytes(&signature.to_bytes()).ok()?,
    };
    certificate.to_der().ok()
}

fn extensions(settings: &Settings) -> der::Result<Vec<Extension>> {
    const AMD: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1");
    let tcb = settings.committed_tcb;
    let values: [(&[u32], Vec<u8>); 11] = [
        (&[1], 0u8.to_der()?),
        (&[2], Ia5StringRef::new("Simulated")?.to_der()?),
        (&[3, 1], tcb.bootloader.to_der()?),
        (&[3, 2], tcb.tee.to_der()?),
        (&[3, 4], 0u8.to_der()?),
        (&[3, 5], 0u8.to_der()?),
        (&[3, 6], 0u8.to_der()?),
        (&[3, 7], 0u8.to_der()?),
        (&[3, 3], tcb.snp.to_der()?),
        (&[3, 8], tcb.microcode.to_der()?),
        (&[4], chip::id(&settings.chip).into()),
    ];
    let extension = |(arcs, value): (&[u32], Vec<u8>)| {
        Ok(Extension {
            extn_id: arcs.iter().try_fold(AMD, |oid, &arc| oid.push_arc(arc))?,
            critical: false,
            extn_value: OctetString::new(value)?,
        })
    };
    values.into_iter().map(extension).collect()
}
