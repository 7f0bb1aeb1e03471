//! A certificate authority in AMD's shape, and chips under it.

use std::sync::LazyLock;
use std::time::Duration;

use nestedsgx_abi::snp_report::{AttestationReport, GuestPolicy, TcbVersion};
use nestedsgx_attest::{Collateral, Product, Verdict, Verifier};
use nestedsgx_attest_core::verify::Anchors;
use nestedsgx_attest_core::verify::roots::{Pin, Root};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::pkcs8::EncodePublicKey;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use rsa::pkcs1::RsaPssParams;
use rsa::{Pss, RsaPrivateKey};
use sha2::{Digest, Sha256, Sha384};
use x509_cert::crl::{CertificateList, RevokedCert, TbsCertList};
use x509_cert::der::asn1::{Any, BitString, Ia5StringRef, OctetString, UtcTime};
use x509_cert::der::oid::db::rfc5912::{ID_RSASSA_PSS, SHA_384_WITH_RSA_ENCRYPTION};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::name::Name;
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate, Version};
use zerocopy::{FromZeros, IntoBytes};

pub const NOW: u64 = 1_750_000_000;
/// The first and last second of every certificate.
pub const VALID: [u64; 2] = [1_600_000_000, 2_500_000_000];
pub const INTERMEDIATE_SERIAL: u32 = 0x10001;

/// The root's and the intermediate's. They are short, to be quick to make.
static KEYS: LazyLock<[RsaPrivateKey; 2]> = LazyLock::new(|| {
    [1, 2].map(|seed| RsaPrivateKey::new(&mut ChaCha8Rng::seed_from_u64(seed), 1024).unwrap())
});

static VENICE: LazyLock<[Pin; 1]> = LazyLock::new(|| {
    let root = Chip::new(Product::Venice).root();
    [(Product::Venice, Sha256::digest(root).into())]
});

pub fn ec_key(seed: u8) -> SigningKey {
    SigningKey::from_slice(&[seed; 48]).unwrap()
}

fn name(common_name: &str) -> Name {
    let amd = "O=Advanced Micro Devices,ST=CA,L=Santa Clara,C=US,OU=Engineering";
    format!("CN={common_name},{amd}").parse().unwrap()
}

fn time(unix: u64) -> Time {
    UtcTime::from_unix_duration(Duration::from_secs(unix))
        .unwrap()
        .into()
}

fn algorithm() -> AlgorithmIdentifierOwned {
    AlgorithmIdentifierOwned {
        oid: ID_RSASSA_PSS,
        parameters: Some(Any::encode_from(&RsaPssParams::new::<Sha384>(48)).unwrap()),
    }
}

fn sign(key: &RsaPrivateKey, body: &impl Encode) -> BitString {
    let (mut rng, digest) = (
        ChaCha8Rng::seed_from_u64(0),
        Sha384::digest(body.to_der().unwrap()),
    );
    BitString::from_bytes(
        &key.sign_with_rng(&mut rng, Pss::new::<Sha384>(), &digest)
            .unwrap(),
    )
    .unwrap()
}

fn issue(
    (issuer, key): (&str, &RsaPrivateKey),
    (subject, public): (&str, &impl EncodePublicKey),
    serial: u32,
    extensions: Option<Vec<Extension>>,
) -> Vec<u8> {
    let public = public.to_public_key_der().unwrap();
    let tbs_certificate = TbsCertificate {
        version: Version::V3,
        serial_number: serial.into(),
        signature: algorithm(),
        issuer: name(issuer),
        validity: Validity {
            not_before: time(VALID[0]),
            not_after: time(VALID[1]),
        },
        subject: name(subject),
        subject_public_key_info: SubjectPublicKeyInfoOwned::from_der(public.as_bytes()).unwrap(),
        issuer_unique_id: None,
        subject_unique_id: None,
        extensions,
    };
    let certificate = Certificate {
        signature: sign(key, &tbs_certificate),
        signature_algorithm: algorithm(),
        tbs_certificate,
    };
    certificate.to_der().unwrap()
}

/// A certificate on the key with this seed, with one extension, as an RA-TLS server has.
pub fn extended_certificate(seed: u8, (id, value): &(&str, Vec<u8>)) -> Vec<u8> {
    let extension = Extension {
        extn_id: id.parse().unwrap(),
        critical: false,
        extn_value: OctetString::new(value.clone()).unwrap(),
    };
    let key = p384::PublicKey::from(ec_key(seed).verifying_key());
    issue(
        ("RATLS", &KEYS[1]),
        ("RATLS", &key),
        1,
        Some(vec![extension]),
    )
}

/// A chip with its report and its certificate's extensions, which a test may change.
pub struct Chip {
    pub product: Product,
    pub report: AttestationReport,
    /// Each under its arc below 1.3.6.1.4.1.3704.1.
    pub extensions: Vec<(&'static str, Vec<u8>)>,
    pub intermediate_name: String,
}

impl Chip {
    /// Its TCB is fmc 1 (on Turin), bootloader 3, tee 2, snp 200, microcode 115, which is safe.
    pub fn new(product: Product) -> Self {
        let (tcb, cpuid) = match product {
            Product::Turin => ([1, 3, 2, 200, 0, 0, 0, 115], [0x1a, 2, 1]),
            Product::Genoa => ([3, 2, 0, 0, 0, 0, 200, 115], [0x19, 0x11, 1]),
            Product::Venice => ([1, 2, 200, 0, 0, 0, 0, 0], [0x1a, 0x50, 0]),
            _ => ([3, 2, 0, 0, 0, 0, 200, 115], [0x19, 1, 2]),
        };
        let report = AttestationReport {
            version: 6,
            platform_info: 1 << 5,
            launch_mit_vector: 3,
            current_mit_vector: 3,
            policy: GuestPolicy(0x30000),
            signature_algo: 1,
            measurement: [0x4d; 48],
            current_tcb: TcbVersion(tcb),
            reported_tcb: TcbVersion(tcb),
            committed_tcb: TcbVersion(tcb),
            launch_tcb: TcbVersion(tcb),
            cpuid,
            ..AttestationReport::new_zeroed()
        };
        let mut chip = Self {
            product,
            report,
            extensions: Vec::new(),
            intermediate_name: format!("SEV-{product}"),
        };
        for (arc, level) in [("3.1", 3_u8), ("3.2", 2), ("3.3", 200), ("3.8", 115)] {
            chip.set(arc, level.to_der().unwrap());
        }
        if product.has_fmc() {
            chip.set("3.9", 1_u8.to_der().unwrap());
        }
        if product.has_extended_tcb() {
            chip.remove("3.1");
            chip.remove("3.8");
        }
        chip.set_text("2", product.name());
        chip.set_id(&[0xc1; 64][..product.chip_id_size()]);
        chip
    }

    pub fn set(&mut self, arc: &'static str, value: Vec<u8>) {
        self.remove(arc);
        self.extensions.push((arc, value));
    }

    pub fn set_text(&mut self, arc: &'static str, text: &str) {
        self.set(arc, Ia5StringRef::new(text).unwrap().to_der().unwrap());
    }

    pub fn remove(&mut self, arc: &str) {
        self.extensions.retain(|(other, _)| *other != arc);
    }

    pub fn set_id(&mut self, id: &[u8]) {
        self.report.chip_id[..id.len()].copy_from_slice(id);
        self.set("4", id.to_vec());
    }

    /// Makes the chip sign with a VLEK.
    pub fn with_vlek(mut self) -> Self {
        self.remove("4");
        self.set_text("5", "CN=cloud.example");
        self.report.key_info = 1 << 2;
        self.intermediate_name = format!("SEV-VLEK-{}", self.product);
        self
    }

    fn root_name(&self) -> String {
        format!("ARK-{}", self.product)
    }

    pub fn root(&self) -> Vec<u8> {
        self.root_with_key(0)
    }

    pub fn root_with_key(&self, index: usize) -> Vec<u8> {
        let (name, key) = (self.root_name(), &KEYS[index]);
        issue((&name, key), (&name, &key.to_public_key()), 0x10000, None)
    }

    pub fn intermediate(&self) -> Vec<u8> {
        let subject = (self.intermediate_name.as_str(), &KEYS[1].to_public_key());
        issue(
            (&self.root_name(), &KEYS[0]),
            subject,
            INTERMEDIATE_SERIAL,
            None,
        )
    }

    pub fn certificate(&self) -> Vec<u8> {
        let extensions = self.extensions.iter().map(|(arc, value)| Extension {
            extn_id: format!("1.3.6.1.4.1.3704.1.{arc}").parse().unwrap(),
            critical: false,
            extn_value: OctetString::new(value.clone()).unwrap(),
        });
        let key = p384::PublicKey::from(ec_key(1).verifying_key());
        let issuer = (self.intermediate_name.as_str(), &KEYS[1]);
        issue(issuer, ("SEV-VCEK", &key), 0, Some(extensions.collect()))
    }

    /// It is signed with PSS all the same.
    pub fn certificate_that_claims_pkcs1(&self) -> Vec<u8> {
        let mut certificate = Certificate::from_der(&self.certificate()).unwrap();
        certificate.tbs_certificate.signature.oid = SHA_384_WITH_RSA_ENCRYPTION;
        certificate.signature = sign(&KEYS[1], &certificate.tbs_certificate);
        certificate.to_der().unwrap()
    }

    pub fn revocation_list(&self, serial: u32, next_update: u64) -> Vec<u8> {
        let tbs_cert_list = TbsCertList {
            version: Version::V2,
            signature: algorithm(),
            issuer: name(&self.root_name()),
            this_update: time(1_700_000_000),
            next_update: Some(time(next_update)),
            revoked_certificates: Some(vec![RevokedCert {
                serial_number: serial.into(),
                revocation_date: time(1_700_000_000),
                crl_entry_extensions: None,
            }]),
            crl_extensions: None,
        };
        let list = CertificateList {
            signature: sign(&KEYS[0], &tbs_cert_list),
            signature_algorithm: algorithm(),
            tbs_cert_list,
        };
        list.to_der().unwrap()
    }

    pub fn signed_report(&self) -> AttestationReport {
        let mut report = self.report;
        let signature: Signature = ec_key(1).sign(&report.as_bytes()[..0x2a0]);
        let (mut r, mut s) = signature.split_bytes();
        r.reverse();
        s.reverse();
        report.signature.r[..48].copy_from_slice(&r);
        report.signature.s[..48].copy_from_slice(&s);
        report
    }

    /// A verifier that has this authority in AMD's place, its ASK built in, and `certificates`.
    /// Of Venice's it has only the root's digest.
    pub fn verifier(&self, certificates: &[&[u8]]) -> Verifier {
        let root = Root {
            product: self.product,
            certificate: &self.root(),
            intermediates: &[&Self::new(self.product).intermediate()],
        };
        let anchors = match self.product {
            Product::Venice => Anchors::new(&[]).unwrap().with_pins(&*VENICE),
            _ => Anchors::new(&[root]).unwrap(),
        };
        let mut verifier = Verifier::with_anchors(anchors);
        // A report of version 2 names no processor.
        verifier.expectations.allow_outdated = self.report.version == 2;
        verifier.at = Some(NOW);
        for bytes in certificates {
            verifier
                .collateral
                .extend(Collateral::parse(bytes).unwrap());
        }
        verifier
    }

    pub fn verify(&self) -> Verdict {
        self.verifier(&[&self.certificate()])
            .verify(self.signed_report().as_bytes())
    }
}
