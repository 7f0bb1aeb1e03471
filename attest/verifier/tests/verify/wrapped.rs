//! Evidence in the wrappers of Azure, Open Enclave, Trustee and go-sev-guest.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest::wrappers::{self, Bound};
use nestedsgx_attest::{Cause, Link, Outcome, Product, Verdict, Verifier};
use prost::encoding::{bytes as bytes_field, uint64 as number_field};
use serde_json::json;
use sev::parser::ByteParser;
use sha2::{Digest, Sha256, Sha512};
use zerocopy::IntoBytes;

use crate::authority::Chip;
use crate::machine::Machine;
use crate::samples::Samples;
use crate::{assert_refused, assert_verified, flipped, outcome};

const CLAIMS: &[u8] = br#"{"keys":[]}"#;

/// A quote of `Machine::new(Product::Milan)` on the SHA-256 of `data`, in its whole buffer.
pub fn quote_on(data: &[u8]) -> Vec<u8> {
    let mut quote = exact_quote_on(data);
    quote.resize(8192, 0);
    quote
}

fn exact_quote_on(data: &[u8]) -> Vec<u8> {
    let mut machine = Machine::new(Product::Milan);
    machine.enclave.reportdata = [0; 64];
    machine.enclave.reportdata[..32].copy_from_slice(&Sha256::digest(data));
    machine.quote()
}

pub fn oe_report(quote: &[u8]) -> Vec<u8> {
    [&[1, 0, 0, 0, 2, 0, 0, 0], &quote.len().to_le_bytes(), quote].concat()
}

pub fn oe_evidence(data: &[u8]) -> Vec<u8> {
    let head = hex::decode("03000000a3a21e871b4d4014b70aa125d2fbcd8c00000000").unwrap();
    [&head[..], &data.len().to_le_bytes(), data].concat()
}

/// Public files hold Intel's quotes, which we open, find bound, and leave to Intel's library.
#[track_caller]
pub fn assert_holds_intels_quote(name: &str, file: &[u8]) {
    let opened = wrappers::open(file).unwrap();
    let report_data = opened.evidence[368..432].try_into().unwrap();
    assert!(
        opened.binding.is_none_or(|it| it.holds(report_data)),
        "{name}"
    );
    assert_malformed(&Verifier::new().verify(file), "Intel quote");
}

#[track_caller]
fn assert_malformed(verdict: &Verdict, reason: &str) {
    let message = assert_refused(verdict, Link::Format, Cause::Malformed);
    assert!(message.contains(reason), "{message}");
}

/// A chip's report on [`CLAIMS`], as Azure's paravisor hands it over.
fn hcl_report(hash_type: u32, digest: &[u8]) -> (Chip, Vec<u8>) {
    let mut chip = Chip::new(Product::Genoa);
    chip.report.report_data[..digest.len()].copy_from_slice(digest);
    let size = CLAIMS.len() as u32;
    let data = [20 + size, 1, 2, hash_type, size];
    let parts = [
        &b"HCLA"[..],
        &[0; 28],
        chip.signed_report().as_bytes(),
        data.as_bytes(),
        CLAIMS,
        &[0; 9],
    ]
    .concat();
    (chip, parts)
}

fn pem(der: Vec<u8>) -> String {
    pem::encode(&pem::Pem::new("CERTIFICATE", der))
}

#[test]
fn azures_report_verifies_with_its_claims_and_its_certificate_json() {
    for (hash_type, digest) in [
        (1, &Sha256::digest(CLAIMS)[..]),
        (3, &Sha512::digest(CLAIMS)),
    ] {
        let (chip, file) = hcl_report(hash_type, digest);
        let chain = pem(chip.intermediate()) + &pem(chip.root());
        let json =
            json!({"vcekCert": pem(chip.certificate()), "certificateChain": chain}).to_string();
        for form in [format!("\u{feff}{json}\r\n"), BASE64_STANDARD.encode(&json)] {
            let verdict = chip.verifier(&[form.as_bytes()]).verify(&file);
            assert_eq!(
                verdict.claims().unwrap().bound,
                Some(Bound::Claims(CLAIMS.into()))
            );
        }
        let verifier = chip.verifier(&[&chip.certificate()]);
        let altered = |at| verifier.verify(&flipped(&file, at));
        assert_refused(
            &altered(32 + 0x90),
            Link::ReportSignature,
            Cause::BadReportSignature,
        );
        assert_refused(&altered(1240), Link::Binding, Cause::BindingMismatch);
        for size in 4..file.len() - 9 {
            assert!(!verifier.verify(&file[..size]).verified());
        }
    }
}

#[test]
fn a_digest_must_be_all_of_the_report_data() {
    let (chip, file) = hcl_report(1, &[&Sha256::digest(CLAIMS)[..], &[1]].concat());
    let verdict = chip.verifier(&[&chip.certificate()]).verify(&file);
    assert_refused(&verdict, Link::Binding, Cause::BindingMismatch);
}

#[test]
fn trustees_json_from_azure_verifies_and_says_what_it_leaves_out() {
    let (chip, report) = hcl_report(1, &Sha256::digest(CLAIMS));
    let forms = |report: &[u8]| {
        let [encoded, vcek] = [report, &chip.certificate()].map(|it| BASE64_URL_SAFE.encode(it));
        [
            json!({"quote": {}, "report": report, "vcek": pem(chip.certificate())}),
            json!({"version": 2, "tpm_quote": {}, "hcl_report": encoded, "vcek": vcek}),
        ]
        .map(|json| chip.verifier(&[]).verify(json.to_string().as_bytes()))
    };
    for verdict in forms(&report) {
        assert_verified(&verdict);
        assert_eq!(outcome(&verdict, Link::Wrapper), Some(Outcome::Warning));
    }
    for verdict in forms(&flipped(&report, 32 + 0x90)) {
        assert_refused(&verdict, Link::ReportSignature, Cause::BadReportSignature);
    }
}

/// A chip whose report has another value in each field that a wrapper spells out.
fn varied(product: Product) -> Chip {
    let mut chip = Chip::new(product);
    let bytes = chip.report.as_mut_bytes();
    let fields = [
        4..8,
        0x10..0x30,
        0x50..0x180,
        0x1e8..0x1eb,
        0x1ec..0x1ef,
        0x1f9..0x200,
    ];
    for at in fields.into_iter().flatten() {
        bytes[at] = at as u8;
    }
    if product == Product::Venice {
        for at in [0x220, 0x240, 0x260]
            .into_iter()
            .flat_map(|start| start..start + 14)
        {
            bytes[at] = at as u8;
        }
    }
    let report = &mut chip.report;
    (report.vmpl, report.key_info) = (1, 1);
    report.current_tcb.0[0] += 3;
    report.committed_tcb.0[0] += 2;
    report.launch_tcb.0[0] += 1;
    chip
}

/// The `sev` crate writes the JSON, as it does in Trustee's attester.
#[test]
fn trustees_json_gives_the_report_back_on_each_processor() {
    for product in [Product::Milan, Product::Turin, Product::Venice] {
        let chip = varied(product);
        let report =
            sev::firmware::guest::AttestationReport::from_bytes(chip.signed_report().as_bytes());
        let entries = [
            ("VCEK", chip.certificate()),
            ("ASK", chip.intermediate()),
            ("ARK", chip.root()),
        ];
        let chain = entries.map(|(name, der)| json!({"cert_type": name, "data": der}));
        let mut json = json!({"attestation_report": report.unwrap(), "cert_chain": chain});
        let verify =
            |json: &serde_json::Value| chip.verifier(&[]).verify(format!("{json:#}").as_bytes());
        assert_verified(&verify(&json));
        json["attestation_report"]["measurement"][0] = 0.into();
        assert_refused(
            &verify(&json),
            Link::ReportSignature,
            Cause::BadReportSignature,
        );
        json["attestation_report"]["chip_id"].take();
        assert_malformed(&verify(&json), "chip_id is missing");
    }
}

/// `sevsnp.Attestation`, from the offsets of the report's fields in the order of their numbers.
fn go_attestation(report: &AttestationReport, vcek: Vec<u8>) -> Vec<u8> {
    let fields = [
        (0, 4),
        (4, 4),
        (8, 8),
        (0x10, 16),
        (0x20, 16),
        (0x30, 4),
        (0x34, 4),
        (0x38, 8),
        (0x40, 8),
        (0x48, 4),
        (0x50, 64),
        (0x90, 48),
        (0xc0, 32),
        (0xe0, 48),
        (0x110, 48),
        (0x140, 32),
        (0x160, 32),
        (0x180, 8),
        (0x1a0, 64),
        (0x1e0, 8),
        (0x1e8, 1),
        (0x1e9, 1),
        (0x1ea, 1),
        (0x1ec, 1),
        (0x1ed, 1),
        (0x1ee, 1),
        (0x1f0, 8),
        (0x2a0, 512),
        (0, 0),
        (0x1f8, 8),
        (0x200, 8),
    ];
    let (mut inner, mut chain, mut outer) = (Vec::new(), Vec::new(), Vec::new());
    for (tag, (at, size)) in (1..).zip(fields) {
        let mut value = report.as_bytes()[at..at + size].to_vec();
        if size > 8 {
            bytes_field::encode(tag, &value, &mut inner);
            continue;
        }
        value.resize(8, 0);
        let number = u64::from_le_bytes(value.try_into().unwrap());
        // Field 29 is Genoa's CPUID.
        number_field::encode(
            tag,
            &if tag == 29 { 0x00a1_0f11 } else { number },
            &mut inner,
        );
    }
    bytes_field::encode(1, &vcek, &mut chain);
    bytes_field::encode(1, &inner, &mut outer);
    bytes_field::encode(2, &chain, &mut outer);
    outer
}

#[test]
fn go_sev_guests_attestation_gives_the_report_back() {
    let chip = varied(Product::Genoa);
    let (mut report, verifier) = (chip.signed_report(), chip.verifier(&[]));
    let file = go_attestation(&report, chip.certificate());
    assert_verified(&verifier.verify(&file));
    assert_verified(&verifier.verify(BASE64_STANDARD.encode(&file).as_bytes()));
    assert_malformed(
        &verifier.verify(&file[..900]),
        "go-sev-guest's attestation is damaged",
    );
    report.measurement[0] ^= 1;
    let verdict = verifier.verify(&go_attestation(&report, chip.certificate()));
    assert_refused(&verdict, Link::ReportSignature, Cause::BadReportSignature);
}

#[test]
fn a_quote_verifies_in_the_frame_that_open_enclave_gets() {
    let machine = Machine::new(Product::Milan);
    let framed = nestedsgx_quote_frame::wrap(&exact_quote_on(b"nonce")).unwrap();
    let evidence = [&framed[..], b"nonce"].concat();
    assert_verified(&machine.judge(&framed, ""));
    assert_verified(&machine.judge(&oe_report(&framed), ""));
    for evidence in [oe_evidence(&evidence), evidence] {
        let verdict = machine.judge(&evidence, "");
        let bound = &verdict.claims().unwrap().bound;
        assert_eq!(*bound, Some(Bound::Claims(b"nonce".into())));
    }
    let verdict = machine.judge(&oe_report(&flipped(&framed, 112)), "");
    assert_refused(&verdict, Link::QuoteSignature, Cause::BadQuoteSignature);
}

#[test]
fn open_enclaves_report_and_evidence_verify_with_their_claims() {
    let machine = Machine::new(Product::Milan);
    assert_eq!(
        machine
            .judge(&oe_report(&quote_on(b"")), "")
            .claims()
            .unwrap()
            .bound,
        None
    );
    for claims in [&b"\0\0nonce"[..], b""] {
        for quote in [quote_on(claims), exact_quote_on(claims)] {
            let data = [&quote, claims].concat();
            let verdict = machine.judge(&oe_evidence(&data), "");
            assert_eq!(
                verdict.claims().unwrap().bound,
                Some(Bound::Claims(claims.into()))
            );
            assert_eq!(verdict.to_json()["claims"], hex::encode(claims));
            assert_verified(&machine.judge(&data, ""));

            let verdict = machine.judge(&oe_evidence(&flipped(&data, 112)), "");
            assert_refused(&verdict, Link::QuoteSignature, Cause::BadQuoteSignature);
            let other = [&data[..], b"!"].concat();
            let verdict = machine.judge(&oe_evidence(&other), "");
            assert_refused(&verdict, Link::Binding, Cause::BindingMismatch);
            assert_malformed(&machine.judge(&other, ""), "after its end");
        }
    }
}

#[test]
fn a_wrapper_that_cannot_be_taken_is_named() {
    let mut tdx = hcl_report(1, &[]).1;
    tdx[1224] = 4;
    let forms: [(&[u8], &str); 10] = [
        (&tdx, "from Intel TDX"),
        (&tdx[..1000], "HCL report is cut short"),
        (
            &[1, 0, 0, 0, 1, 0, 0, 0, 0],
            "local report of Open Enclave's",
        ),
        (
            &oe_report(&[0; 9])[..20],
            "Open Enclave's evidence is cut short",
        ),
        (br#"{"vcekCert": ""}"#, "--certs"),
        (br#"{"quote": "AwAC"}"#, "Intel SGX or TDX"),
        (br#"{"report": {"version": 2}}"#, "go-sev-guest's JSON"),
        (
            b"report: {\n  version: 5\n  policy: 196608",
            "go-sev-guest's text",
        ),
        (b"eyJhbGciOiJSUzI1NiJ9.e30.c2ln\n", "JSON Web Token"),
        (br#"{"attestation_report": {"#, "JSON is damaged"),
    ];
    for (file, reason) in forms {
        assert_malformed(&Verifier::new().verify(file), reason);
    }
}

#[test]
#[cfg_attr(
    not(has_wrapped_evidence),
    ignore = "built without ../shared/wrapped-evidence"
)]
fn real_wrappers_verify() {
    let samples = Samples::wrapped();
    let mut verifier = Verifier::new();
    (verifier.at, verifier.expectations.allow_outdated) = (Some(1_790_000_000), true);
    for name in [
        "trustee-azure-v0.json",
        "trustee-azure-v1.json",
        "trustee-azure-v2.json",
        "trustee-azure-genoa.json",
        "trustee-snp.json",
        "trustee-snp-2023.json",
        "go-sev-guest-genoa.pb",
    ] {
        let verdict = verifier.verify(&samples.read(name));
        assert!(verdict.verified(), "{name}\n{verdict}");
    }
    assert_holds_intels_quote("report", &samples.read("oe-sgx_report_bad.bin"));
    assert_holds_intels_quote(
        "evidence",
        &oe_evidence(&samples.read("oe-signal.evidence")),
    );
}

#[test]
fn a_refusal_repeats_no_control_character_of_the_evidence() {
    let pem = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END \x1b[2J\nVERIFIED-----\n";
    let verdict = Machine::new(Product::Milan).judge(pem, "");
    let detail = assert_refused(&verdict, Link::Format, Cause::Malformed);
    assert!(detail.contains("VERIFIED") && !detail.contains(char::is_control));
}
