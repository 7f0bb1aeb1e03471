//! RA-TLS certificates, from a file and from a server on the loopback interface.

use ciborium::Value;
use der::{Any, Decode, Encode};
use nestedsgx_attest::wrappers::{self, Bound};
use nestedsgx_attest::{Cause, Link, Product};
use p384::pkcs8::EncodePublicKey;
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use crate::authority::{Chip, ec_key, extended_certificate};
use crate::machine::Machine;
use crate::samples::Samples;
use crate::wrapped::{assert_holds_intels_quote, oe_evidence, oe_report, quote_on};
use crate::{assert_refused, flipped};

fn key(seed: u8) -> Vec<u8> {
    let key = p384::PublicKey::from(ec_key(seed).verifying_key());
    key.to_public_key_der().unwrap().into_vec()
}

fn cbor(value: Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(&value, &mut bytes).unwrap();
    bytes
}

fn claims(key: &[u8]) -> Vec<u8> {
    let entry = cbor(Value::Array(vec![1.into(), Sha256::digest(key)[..].into()]));
    cbor(Value::Map(vec![("pubkey-hash".into(), entry.into())]))
}

fn tagged(quote: Vec<u8>, claims: Vec<u8>) -> (&'static str, Vec<u8>) {
    let pair = Value::Array(vec![quote.into(), claims.into()]);
    ("2.23.133.5.4.9", cbor(Value::Tag(60000, pair.into())))
}

/// Each kind of extension that vouches for the key with this seed.
fn extensions(seed: u8) -> Vec<(&'static str, Vec<u8>)> {
    let key = p384::PublicKey::from(ec_key(seed).verifying_key());
    let pem = key.to_public_key_pem(Default::default()).unwrap() + "\0";
    let (der, pem) = (self::key(seed), pem.as_bytes());
    vec![
        tagged(quote_on(&claims(&der)), claims(&der)),
        ("0.6.9.42.840.113741.1337.6", quote_on(&der)),
        ("1.2.840.113741.1.13.1", quote_on(pem)),
        ("1.3.6.1.4.1.311.105.1", oe_report(&quote_on(pem))),
        ("1.3.6.1.4.1.311.105.1", oe_report(&quote_on(&der))),
        (
            "1.3.6.1.4.1.311.105.2",
            oe_evidence(&[&quote_on(pem), pem].concat()),
        ),
    ]
}

#[test]
fn each_kind_of_certificate_verifies_only_on_the_key_that_its_quote_names() {
    let machine = Machine::new(Product::Milan);
    for extension in extensions(5) {
        let der = extended_certificate(5, &extension);
        let pem = pem::encode(&pem::Pem::new("CERTIFICATE", &der[..]));
        for file in [
            &der[..],
            format!("\u{feff}subject=RATLS\r\n\r\n{pem}").as_bytes(),
        ] {
            let verdict = machine.judge(file, "");
            assert_eq!(verdict.claims().unwrap().bound, Some(Bound::Key(key(5))));
            assert_eq!(verdict.to_json()["public_key"], hex::encode(key(5)));
            assert!(nestedsgx_attest::is_quote(file));
        }
        let stolen = machine.judge(&extended_certificate(6, &extension), "");
        assert_refused(&stolen, Link::Binding, Cause::BindingMismatch);

        let mrenclave = der.windows(32).position(|at| at == [0xe1; 32]).unwrap();
        let altered = machine.judge(&flipped(&der, mrenclave), "");
        assert_refused(&altered, Link::QuoteSignature, Cause::BadQuoteSignature);
    }
}

/// Changes the field of a certificate's body that has this place.
fn with_field(certificate: &[u8], place: usize, field: &[u8]) -> Vec<u8> {
    let mut parts = Vec::<Any>::from_der(certificate).unwrap();
    let mut fields: Vec<Any> = parts[0].decode_as().unwrap();
    fields[place] = Any::from_der(field).unwrap();
    parts[0] = Any::encode_from(&fields).unwrap();
    parts.to_der().unwrap()
}

/// As EGo's, whose template has no `NotBefore`.
fn from_the_year_1(certificate: &[u8]) -> Vec<u8> {
    let validity = b"\x30\x20\x18\x0f00010101000000Z\x17\x0d280101000000Z";
    with_field(certificate, 4, validity)
}

#[test]
fn a_certificates_dates_and_serial_number_count_for_nothing() {
    let machine = Machine::new(Product::Milan);
    let der = extended_certificate(5, &extensions(5)[4]);
    let long_serial = [&[2, 32][..], &[7; 32]].concat();
    for file in [from_the_year_1(&der), with_field(&der, 1, &long_serial)] {
        let verdict = machine.judge(&file, "");
        assert_eq!(verdict.claims().unwrap().bound, Some(Bound::Key(key(5))));
    }
}

#[test]
fn claims_on_another_key_cannot_be_put_beside_a_quote() {
    let spliced = tagged(quote_on(&claims(&key(5))), claims(&key(6)));
    let verdict = Machine::new(Product::Milan).judge(&extended_certificate(6, &spliced), "");
    assert_refused(&verdict, Link::Binding, Cause::BindingMismatch);
}

#[test]
fn what_begins_as_a_quote_is_never_read_as_a_certificate() {
    let der = extended_certificate(5, &extensions(5)[0]);
    let text = format!("\n{}", pem::encode(&pem::Pem::new("CERTIFICATE", der)));
    let text: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let machine = Machine::new(Product::Milan);
    let verify = |id: &[u8]| machine.judge(&[b"\xff\xfe0123456789", id, &text].concat(), "");
    assert!(verify(b"Some other text\0").verified());
    assert!(!verify(b"NestedSGX quote\0").verified());
}

#[test]
fn a_certificate_with_no_quote_is_named() {
    let machine = Machine::new(Product::Milan);
    for (file, reason) in [
        (Chip::new(Product::Milan).certificate(), "holds no quote"),
        (
            extended_certificate(5, &("2.23.133.5.4.9", vec![0x9b; 9])),
            "tagged evidence",
        ),
        (
            extended_certificate(
                5,
                &(
                    "1.2.840.113741.1337.6",
                    machine.chip.signed_report().as_bytes().into(),
                ),
            ),
            "no NestedSGX quote",
        ),
        (
            extended_certificate(5, &extensions(5)[0])[..900].into(),
            "cut short",
        ),
    ] {
        let message = assert_refused(&machine.judge(&file, ""), Link::Format, Cause::Malformed);
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
#[cfg_attr(
    not(has_wrapped_evidence),
    ignore = "built without ../shared/wrapped-evidence"
)]
fn real_certificates_are_bound_to_their_keys() {
    let samples = Samples::wrapped();
    for name in [
        "gramine-cert.pem",
        "intel-sgxsdk-cert.pem",
        "rats-tls-cert.pem",
        "oe-sgx_cert_ec_bad.der",
        "oe-sgx_cert_rsa_bad.der",
    ] {
        let file = samples.read(name);
        assert!(matches!(
            wrappers::open(&file).unwrap().binding.unwrap().bound,
            Bound::Key(_)
        ));
        assert_holds_intels_quote(name, &file);
    }
}

#[cfg(feature = "tls")]
mod servers {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::sync::Arc;
    use std::time::Duration;

    use nestedsgx_attest::Outcome;
    use nestedsgx_attest::tls::ServerCertificate;
    use p384::pkcs8::EncodePrivateKey;
    use rustls::pki_types::PrivateKeyDer;
    use rustls::sign::{CertifiedKey, SingleCertAndKey};
    use rustls::version::{TLS12, TLS13};
    use rustls::{ServerConfig, ServerConnection, SupportedProtocolVersion};

    use super::*;
    use crate::{assert_verified, outcome};

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn serve(answer: impl FnOnce(TcpStream) + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || answer(listener.accept().unwrap().0));
        address
    }

    fn serve_tls(
        certificate: Vec<u8>,
        seed: u8,
        version: &'static SupportedProtocolVersion,
    ) -> String {
        #[expect(deprecated, reason = "it lacks post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let key = p384::SecretKey::from(ec_key(seed)).to_pkcs8_der().unwrap();
        let key = PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into());
        let key = provider.key_provider.load_private_key(key).unwrap();
        let pair = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.into()], key));
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(pair));
        serve(|mut socket| {
            drop(
                ServerConnection::new(config.into())
                    .unwrap()
                    .complete_io(&mut socket),
            )
        })
    }

    #[test]
    fn a_server_must_hold_the_key_that_its_quote_names() {
        let verifier = Machine::new(Product::Milan).verifier(&[]);
        for version in [&TLS12, &TLS13] {
            let fetch = |certified, held| {
                let certificate =
                    from_the_year_1(&extended_certificate(certified, &extensions(5)[0]));
                ServerCertificate::fetch(&serve_tls(certificate, held, version), TIMEOUT)
            };
            let verdict = verifier.verify_server(&fetch(5, 5).unwrap());
            assert_verified(&verdict);
            assert_eq!(outcome(&verdict, Link::Handshake), Some(Outcome::Pass));
            assert!(!verdict.to_string().contains("replay"));

            let verdict = verifier.verify_server(&fetch(6, 6).unwrap());
            assert_refused(&verdict, Link::Binding, Cause::BindingMismatch);
            let error = fetch(5, 6).err().unwrap().to_string();
            assert!(error.contains("handshake failed"), "{error}");
        }
    }

    #[test]
    fn a_server_that_is_silent_or_speaks_no_tls_is_named() {
        let linger = |mut socket: TcpStream| drop(std::io::copy(&mut socket, &mut std::io::sink()));
        let http = serve(move |mut socket| {
            socket
                .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                .unwrap();
            linger(socket);
        });
        for (address, timeout, reason) in [
            (serve(linger), Duration::from_millis(200), "in time"),
            (http, TIMEOUT, "handshake failed"),
            ("127.0.0.1".into(), TIMEOUT, "HOST:PORT"),
        ] {
            let error = ServerCertificate::fetch(&address, timeout)
                .err()
                .unwrap()
                .to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
