//! AMD's certificates and revocation lists (VCEK specification 57230).

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use nestedsgx_abi::snp_report::{AttestationReport, SigningKey};
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use ring::signature::{RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use rsa::pkcs1::DecodeRsaPublicKey;
use rsa::traits::PublicKeyParts;
use rsa::{Pss, RsaPublicKey};
use sha2::{Digest, Sha384};
use x509_cert::crl::CertificateList;
use x509_cert::der::asn1::{AnyRef, BitString, Ia5StringRef, ObjectIdentifier, OctetStringRef};
use x509_cert::der::oid::db::{rfc4519, rfc5912};
use x509_cert::der::{self, Decode, Reader, SliceReader, Tagged};
use x509_cert::name::Name;
use x509_cert::spki::AlgorithmIdentifierOwned;

use crate::product::{Product, Tcb};

const fn oid(dotted: &str) -> ObjectIdentifier {
    ObjectIdentifier::new_unwrap(dotted)
}

const PRODUCT_NAME: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.2");
const BOOTLOADER_SPL: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.3.1");
const TEE_SPL: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.3.2");
const SNP_SPL: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.3.3");
const MICROCODE_SPL: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.3.8");
const FMC_SPL: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.3.9");
const HARDWARE_ID: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.4");
const PROVIDER_ID: ObjectIdentifier = oid("1.3.6.1.4.1.3704.1.5");

/// A certificate's place in a chain, judged by its content and never by a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A self-signed certificate: an ARK.
    Root,
    /// An ASK or an ASVK.
    Intermediate,
    /// The certificate of a key that signs reports.
    Signing(SigningKey),
}

const AMD_RSA_BITS: usize = 4096;

/// Twice as deep as anything in AMD's certificates.
const MAX_DEPTH: u8 = 16;

/// The `der` crate allocates what a value's header claims before it looks for the bytes, so a short
/// certificate could take 256 MiB. This reads every value by reference first.
fn check_lengths(bytes: &[u8], depth: u8) -> der::Result<()> {
    let below = depth.checked_sub(1).ok_or(der::ErrorKind::Overlength)?;
    let mut reader = SliceReader::new(bytes)?;
    while !reader.is_finished() {
        let value = AnyRef::decode(&mut reader)?;
        if value.tag().is_constructed() {
            check_lengths(value.value(), below)?;
        }
    }
    Ok(())
}

/// A certificate, with the bytes that it came as: AMD's do not survive being encoded again.
#[derive(Clone)]
pub struct Certificate {
    der: Vec<u8>,
    parsed: x509_cert::Certificate,
}

impl Certificate {
    /// Reads a certificate.
    pub fn from_der(der: &[u8]) -> der::Result<Self> {
        check_lengths(der, MAX_DEPTH)?;
        Ok(Self {
            parsed: x509_cert::Certificate::from_der(der)?,
            der: der.to_vec(),
        })
    }

    /// The bytes that it came as.
    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// Its place in a chain.
    pub fn role(&self) -> Role {
        let tbs = &self.parsed.tbs_certificate;
        if tbs.subject_public_key_info.algorithm.oid == rfc5912::ID_EC_PUBLIC_KEY {
            Role::Signing(match self.extension(PROVIDER_ID) {
                Some(_) => SigningKey::Vlek,
                None => SigningKey::Vcek,
            })
        } else if tbs.subject == tbs.issuer {
            Role::Root
        } else {
            Role::Intermediate
        }
    }

    /// The subject's common name, safe to print.
    pub fn name(&self) -> String {
        common_name(&self.parsed.tbs_certificate.subject)
    }

    /// The issuer's common name, safe to print.
    pub fn issuer_name(&self) -> String {
        common_name(&self.parsed.tbs_certificate.issuer)
    }

    /// The first and the last second of validity, in Unix time.
    pub fn validity(&self) -> (u64, u64) {
        let validity = self.parsed.tbs_certificate.validity;
        (
            validity.not_before.to_unix_duration().as_secs(),
            validity.not_after.to_unix_duration().as_secs(),
        )
    }

    /// Whether its issuer's name is the subject of `issuer`.
    pub fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.parsed.tbs_certificate.issuer == issuer.parsed.tbs_certificate.subject
    }

    /// The digest of its key, by which a policy revokes it.
    pub fn key_digest(&self) -> Option<[u8; 32]> {
        let spki = &self.parsed.tbs_certificate.subject_public_key_info;
        Some(crate::policy::key_digest(&der::Encode::to_der(spki).ok()?))
    }

    /// Whether the two have the same public key.
    pub fn has_key_of(&self, other: &Self) -> bool {
        self.key() == other.key()
    }

    /// Whether `issuer` issued and signed it.
    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        let parsed = &self.parsed;
        self.names_as_issuer(issuer)
            && parsed.signature_algorithm == parsed.tbs_certificate.signature
            && issuer.made(&parsed.signature, &parsed.signature_algorithm, &self.der)
    }

    /// Whether this certificate's key signed `report`.
    pub fn signed_report(&self, report: &AttestationReport) -> bool {
        let fields = &report.signature;
        let (r, r_padding) = fields.r.split_at(48);
        let (s, s_padding) = fields.s.split_at(48);
        let mut padding = r_padding.iter().chain(s_padding).chain(&fields.reserved);
        let big_endian: Vec<u8> = r.iter().rev().chain(s.iter().rev()).copied().collect();
        let key = VerifyingKey::from_sec1_bytes(self.key());
        match (key, Signature::from_slice(&big_endian)) {
            (Ok(key), Ok(signature)) if padding.all(|&byte| byte == 0) => {
                key.verify(report.signed_bytes(), &signature).is_ok()
            }
            _ => false,
        }
    }

    /// The product that a VCEK or VLEK claims, if it is one that we know.
    pub fn product(&self) -> Option<Product> {
        let name = Ia5StringRef::from_der(self.extension(PRODUCT_NAME)?).ok()?;
        Product::from_name(name.as_str())
    }

    /// The cloud provider that a VLEK was issued to, safe to print.
    pub fn provider(&self) -> Option<String> {
        let name = Ia5StringRef::from_der(self.extension(PROVIDER_ID)?).ok()?;
        Some(name.as_str().escape_debug().to_string())
    }

    /// The TCB that a VCEK or VLEK is for, or the name of a component that it lacks.
    pub fn tcb(&self, product: Product) -> Result<Tcb, &'static str> {
        let level = |id, name| {
            let value = self.extension(id).ok_or(name)?;
            u8::from_der(value).map_err(|_| name)
        };
        let level_if = |has: bool, id, name| if has { level(id, name) } else { Ok(0) };
        Ok(Tcb {
            fmc: level_if(product.has_fmc(), FMC_SPL, "fmc")?,
            bootloader: level_if(!product.has_extended_tcb(), BOOTLOADER_SPL, "bootloader")?,
            tee: level(TEE_SPL, "tee")?,
            snp: level(SNP_SPL, "snp")?,
            microcode: level_if(!product.has_extended_tcb(), MICROCODE_SPL, "microcode")?,
        })
    }

    /// The chip that a VCEK is for, padded as in a report.
    pub fn chip_id(&self) -> Option<[u8; 64]> {
        let value = self.extension(HARDWARE_ID)?;
        // A raw ID can begin like an octet string, so only the length tells the two apart.
        let id = match value.len() {
            8 | 64 => value,
            10 | 66 => OctetStringRef::from_der(value).ok()?.as_bytes(),
            _ => return None,
        };
        let mut padded = [0; 64];
        padded[..id.len()].copy_from_slice(id);
        Some(padded)
    }

    fn key(&self) -> &[u8] {
        let info = &self.parsed.tbs_certificate.subject_public_key_info;
        info.subject_public_key.raw_bytes()
    }

    fn extension(&self, id: ObjectIdentifier) -> Option<&[u8]> {
        let mut extensions = self.parsed.tbs_certificate.extensions.iter().flatten();
        let extension = extensions.find(|extension| extension.extn_id == id)?;
        Some(extension.extn_value.as_bytes())
    }

    /// Whether this key made `signature` over the first element of the sequence `der`. The
    /// parameters are always AMD's, so the signed object cannot choose weaker ones.
    fn made(
        &self,
        signature: &BitString,
        algorithm: &AlgorithmIdentifierOwned,
        der: &[u8],
    ) -> bool {
        let verify = || {
            let content = AnyRef::from_der(der).ok()?.value();
            let signed = SliceReader::new(content).ok()?.tlv_bytes().ok()?;
            let signature = signature.as_bytes()?;
            let key = RsaPublicKey::from_pkcs1_der(self.key()).ok()?;
            // `ring` is several times as fast, but refuses a private root's key if that is short.
            if key.n().bits() == AMD_RSA_BITS {
                let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, self.key());
                return key.verify(signed, signature).ok();
            }
            key.verify(Pss::new::<Sha384>(), &Sha384::digest(signed), signature)
                .ok()
        };
        algorithm.oid == rfc5912::ID_RSASSA_PSS && verify().is_some()
    }
}

/// A root's list of the intermediate certificates that it has withdrawn.
#[derive(Clone)]
pub struct RevocationList {
    der: Vec<u8>,
    parsed: CertificateList,
}

impl RevocationList {
    /// Reads a revocation list.
    pub fn from_der(der: &[u8]) -> der::Result<Self> {
        check_lengths(der, MAX_DEPTH)?;
        Ok(Self {
            parsed: CertificateList::from_der(der)?,
            der: der.to_vec(),
        })
    }

    /// The issuer's common name, safe to print.
    pub fn issuer_name(&self) -> String {
        common_name(&self.parsed.tbs_cert_list.issuer)
    }

    /// When the list was issued and when the next is due, in Unix time.
    pub fn period(&self) -> (u64, Option<u64>) {
        let list = &self.parsed.tbs_cert_list;
        let next = list.next_update.map(|at| at.to_unix_duration().as_secs());
        (list.this_update.to_unix_duration().as_secs(), next)
    }

    /// Whether `root` issued and signed the list.
    pub fn is_signed_by(&self, root: &Certificate) -> bool {
        let parsed = &self.parsed;
        parsed.tbs_cert_list.issuer == root.parsed.tbs_certificate.subject
            && parsed.signature_algorithm == parsed.tbs_cert_list.signature
            && root.made(&parsed.signature, &parsed.signature_algorithm, &self.der)
    }

    /// Whether the list withdraws `certificate`.
    pub fn revokes(&self, certificate: &Certificate) -> bool {
        let (list, tbs) = (
            &self.parsed.tbs_cert_list,
            &certificate.parsed.tbs_certificate,
        );
        let mut revoked = list.revoked_certificates.iter().flatten();
        list.issuer == tbs.issuer && revoked.any(|entry| entry.serial_number == tbs.serial_number)
    }
}

fn common_name(name: &Name) -> String {
    let mut attributes = name.0.iter().flat_map(|part| part.0.iter());
    match attributes.find(|attribute| attribute.oid == rfc4519::CN) {
        Some(name) => name.value.value().escape_ascii().to_string(),
        None => "(no name)".into(),
    }
}
