//! Reports, certificates and expectations as users have them.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use nestedsgx_attest::{Cause, Collateral, Link, Product, Verifier, input};
use nestedsgx_attest_core::cert_table::{ARK, ASK, VCEK, VLEK};
use zerocopy::IntoBytes;

use crate::authority::Chip;
use crate::samples::Samples;
use crate::{assert_refused, assert_verified, flipped, table};

fn to_pem(der: &[u8]) -> String {
    pem::encode(&pem::Pem::new("CERTIFICATE", der)).replace("\r\n", "\n")
}

/// `text` as editors and shells save it.
fn saved_forms(text: &str) -> Vec<Vec<u8>> {
    let utf16 = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let texts = [
        text.to_owned(),
        text.trim_end().to_owned(),
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("\n\n{}\n", text.replace('\n', " \n")),
    ];
    texts
        .into_iter()
        .map(String::into_bytes)
        .chain([utf16])
        .collect()
}

#[test]
fn a_report_may_be_hex_or_base64_or_as_the_ioctl_returns_it() {
    let chip = Chip::new(Product::Milan);
    let (verifier, report) = (chip.verifier(&[&chip.certificate()]), chip.signed_report());
    let report = report.as_bytes();
    let lines = |size, encode: fn(&[u8]) -> String| -> String {
        report
            .chunks(size)
            .map(|line| encode(line) + "\n")
            .collect()
    };
    let texts = [
        lines(30, |line| hex::encode(line)),
        lines(1, |line| hex::encode_upper(line)),
        format!("0x{}", hex::encode(report)),
        lines(57, |line| STANDARD.encode(line)),
        URL_SAFE_NO_PAD.encode(report),
    ];
    let mut response = [&[0, 0, 0, 0, 0xa0, 4], &[0; 26][..], report].concat();
    response.resize(4000, 0);
    for form in texts
        .iter()
        .flat_map(|text| saved_forms(text))
        .chain([response])
    {
        assert_verified(&verifier.verify(&form));
    }
}

#[test]
fn a_chain_may_be_one_pem_file_in_any_order() {
    let chip = Chip::new(Product::Milan);
    let chain = [chip.intermediate(), chip.certificate(), chip.root()];
    let text = chain
        .map(|der| format!("subject=a comment\n{}", to_pem(&der)))
        .concat();
    for form in saved_forms(&text) {
        let verifier = chip.verifier(&[&form]);
        assert_eq!(verifier.collateral.certificates.len(), 3);
        assert_verified(&verifier.verify(chip.signed_report().as_bytes()));
    }
    for cut in [10, 100] {
        assert!(Collateral::parse(&text.as_bytes()[..text.len() - cut]).is_err());
    }
}

/// snpguest#159
#[test]
fn files_in_a_directory_are_known_by_content() {
    let (chip, folder) = (Chip::new(Product::Milan), tempfile::tempdir().unwrap());
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("ask.pem", &chip.certificate());
    write("vcek.der", to_pem(&chip.intermediate()).as_bytes());
    write("root", &chip.root());
    write("report.bin", chip.signed_report().as_bytes());
    write("notes.txt", b"not a certificate");
    write("._ask.pem", b"\0\x05\x16\x07");
    write(
        "owner.pem",
        pem::encode(&pem::Pem::new("PRIVATE KEY", [1])).as_bytes(),
    );
    write("disk.img", &vec![1; input::MAX_SIZE + 1]);
    let mut verifier = chip.verifier(&[]);
    verifier.collateral = Collateral::load(folder.path()).unwrap();
    assert_eq!(verifier.collateral.certificates.len(), 3);
    assert_verified(&verifier.verify(chip.signed_report().as_bytes()));

    for damaged in [&chip.root()[..300], &flipped(&chip.root(), 0), b""] {
        write("ark.pem", damaged);
        let error = Collateral::load(folder.path()).err().unwrap().to_string();
        assert!(error.contains("ark.pem"), "{error}");
    }
}

/// go-sev-guest#66
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_real_table_of_pem_certificates_works_alone_or_after_the_report() {
    let samples = Samples::reports();
    let sample = samples.get("genoa-v3-veraison");
    let table = samples.read("genoa-v3-veraison/cert_table.bin");
    assert_verified(&sample.verify_with(&[&table]));
    assert_verified(
        &sample
            .verifier(&[])
            .verify(&[&sample.report[..], &table].concat()),
    );
    assert!(Collateral::parse(&table[..3000]).is_err());
}

/// snpguest#36
#[test]
fn a_vlek_is_taken_from_a_table_past_unknown_entries() {
    let chip = Chip::new(Product::Genoa).with_vlek();
    let (vlek, asvk, root) = (
        chip.certificate(),
        to_pem(&chip.intermediate()),
        chip.root(),
    );
    let table = table(&[
        ([9; 16], b"unknown"),
        (VLEK, &vlek),
        (ASK, asvk.as_bytes()),
        (ARK, &root),
    ]);
    let verdict = chip
        .verifier(&[&table])
        .verify(chip.signed_report().as_bytes());
    assert_verified(&verdict);
    assert_eq!(verdict.to_json()["signing_key"], "vlek");
}

#[test]
fn the_operators_certificates_replace_a_hosts_bad_ones() {
    let chip = Chip::new(Product::Milan);
    let evidence = [chip.signed_report().as_bytes(), &table(&[(VCEK, b"junk")])].concat();
    assert_refused(
        &chip.verifier(&[]).verify(&evidence),
        Link::Format,
        Cause::Malformed,
    );
    assert_verified(&chip.verifier(&[&chip.certificate()]).verify(&evidence));
}

#[test]
fn truncated_huge_and_foreign_input_is_refused_with_the_reason() {
    let report = Chip::new(Product::Milan).signed_report();
    let (report, verifier) = (report.as_bytes(), Verifier::new());
    for (evidence, reason) in [
        (&[][..], "it has 0 bytes"),
        (&report[..1183], "it has 1183 bytes"),
        (&[report, b"x"].concat(), "these 1185 bytes"),
        (
            &hex::encode(report).as_bytes()[..2001],
            "the hex is cut short",
        ),
        (b"<report>", "neither hex nor"),
        (b"{\"report\": 1}", "this JSON is not"),
        (&[&[3, 0, 2, 0], report].concat(), "Intel quote"),
        (&vec![0; input::MAX_SIZE + 1], "too large"),
    ] {
        let message = assert_refused(&verifier.verify(evidence), Link::Format, Cause::Malformed);
        assert!(message.contains(reason), "{message}");
    }
    let endless = input::read(Path::new("/dev/zero")).unwrap_err();
    assert!(endless.to_string().contains("too large"));
}

#[test]
fn a_toml_file_sets_what_flags_set() {
    let (a, b) = ("aB".repeat(32), "01".repeat(32));
    let mut flags = Verifier::new();
    flags.expect("mrenclave", &[&a, &b]).unwrap();
    flags.expect("min-svn", &["3"]).unwrap();
    flags.expect("allow-debug", &["true"]).unwrap();
    flags.expect("min-tcb", &["snp=8, tee=1"]).unwrap();
    assert_eq!(flags.expectations.mrenclave, [[0xab; 32], [1; 32]]);

    let text = format!(
        "mrenclave = ['{a}', '{b}']\nmin_svn = 3\nallow-debug = true\n[min-tcb]\nsnp = 8\ntee = 1\n"
    );
    for form in saved_forms(&text) {
        let mut file = Verifier::new();
        file.expect_toml(&form).unwrap();
        assert_eq!(file.expectations, flags.expectations);
    }
}

#[test]
fn an_expectation_that_would_check_nothing_is_an_error() {
    for (text, reason) in [
        ("mrenclav = 'ab'", "\"mrenclav\" is not an expectation"),
        ("# nothing", "no expectations"),
        ("mrenclave = []", "the list is empty"),
        ("mrenclave = ''", "64 hex digits are needed, not 0"),
        ("report-data = ''", "2 to 128 hex digits"),
        ("report-data = 0x10", "quotes"),
        ("min-svn = 65536", "min-svn"),
        ("min-svn = [1, 2]", "one value"),
        ("min-tcb = 'ucode=3'", "not a TCB component"),
        ("min-tcb = {}", "not a TCB component"),
    ] {
        let error = Verifier::new()
            .expect_toml(text.as_bytes())
            .unwrap_err()
            .to_string();
        assert!(error.contains(reason), "{text}: {error}");
    }
}
