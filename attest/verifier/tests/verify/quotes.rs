//! Quotes, link by link.

use nestedsgx_abi::sgx::AttributeFlags;
use nestedsgx_attest::{Cause, Link, Product, Verifier};
use nestedsgx_attest_core::cert_table::{ARK, ASK, CertTable, VCEK};
use nestedsgx_attest_core::policy;
use nestedsgx_attest_core::quote::{self, Quote};
use nestedsgx_attest_core::report_data::Purpose;
use zerocopy::IntoBytes;

use crate::authority::ec_key;
use crate::machine::{Machine, digest};
use crate::samples::Samples;
use crate::{assert_refused, assert_verified, flipped, table};

/// Stored quotes must verify in later releases, so this spells the layout out.
#[test]
fn the_layout_is_the_documented_one() {
    use p384::ecdsa::signature::Verifier;
    use sha2::{Digest, Sha384};

    let mut machine = Machine::new(Product::Milan).owned(1);
    (machine.floors.root, machine.floors.enclave) = (2.into(), 3.into());
    let (quote, policy) = (machine.quote(), machine.policy.as_ref().unwrap());
    let aik = *ec_key(2).verifying_key();
    assert_eq!(
        quote[..30],
        *b"\x03\0NS\0\0\0\0\0\0\0\0NestedSGX quote\0\x01\0"
    );
    assert_eq!(quote[30..48], [0; 18]);
    assert_eq!(quote[48..432], *machine.enclave.as_bytes());
    assert_eq!(quote[432..436], (quote.len() as u32 - 436).to_le_bytes());
    assert_eq!(quote[532..629], *aik.to_encoded_point(false).as_bytes());
    assert_eq!(quote[629..1813], *machine.chip.signed_report().as_bytes());
    assert_eq!(
        quote[629 + 0x50..][..64],
        [&b"NestedSGX/aik/v1"[..], &Sha384::digest(&quote[532..629])].concat()
    );
    assert_eq!(quote[1813..2057], [&[1, 0, 240, 0], &policy[..]].concat());
    let floors = [
        &[3, 0, 16, 0][..],
        &2_u64.to_le_bytes(),
        &3_u64.to_le_bytes(),
    ];
    assert_eq!(quote[2057..2077], floors.concat());
    assert_eq!(quote[2077..2089], [4, 0, 8, 0, 3, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(quote[2089..2091], [0, 0x80]);
    let signature = p384::ecdsa::Signature::from_slice(&quote[436..532]).unwrap();
    aik.verify(&[&quote[..432], &quote[532..2089]].concat(), &signature)
        .unwrap();
}

#[test]
fn a_quote_verifies_alone_and_says_that_no_identity_was_checked() {
    let machine = Machine::new(Product::Genoa);
    let mut whole_buffer = machine.quote();
    whole_buffer.resize(quote::MAX_SIZE, 0);
    let verdict = machine.judge(&whole_buffer, "");
    assert_eq!(verdict.claims().unwrap().enclave, Some(machine.enclave));
    assert_eq!(verdict.to_json()["report_data"], "da".repeat(64));
    assert!(
        !verdict.identity_checked() && verdict.to_string().contains("identity was NOT checked")
    );
}

#[test]
fn each_expectation_of_an_enclave_is_held() {
    let (machine, firmware) = (
        Machine::new(Product::Milan),
        digest("measurement", "4d", 48),
    );
    let cpusvn = |levels: &str| format!("min-cpusvn = '{levels:0<32}'\n");
    let cases = [
        (
            digest("mrenclave", "e1", 32),
            digest("mrenclave", "51", 32),
            Link::Identity,
            Cause::IdentityMismatch,
        ),
        (
            digest("mrsigner", "51", 32),
            digest("mrsigner", "e1", 32),
            Link::Identity,
            Cause::IdentityMismatch,
        ),
        (
            "product-id = 7\n".into(),
            "product-id = 6".into(),
            Link::Identity,
            Cause::IdentityMismatch,
        ),
        (
            "min-svn = 4\n".into(),
            "min-svn = 5".into(),
            Link::Identity,
            Cause::SvnTooOld,
        ),
        (
            cpusvn("030200000000c873ff"),
            cpusvn("0003"),
            Link::Enclave,
            Cause::SvnTooOld,
        ),
        (
            String::new(),
            cpusvn("00000000000000000101"),
            Link::Enclave,
            Cause::SvnTooOld,
        ),
        (
            digest("report-data", "da", 64),
            digest("report-data", "da", 63),
            Link::ReportData,
            Cause::ReportDataMismatch,
        ),
    ];
    let (quote, mut all) = (machine.quote(), firmware.clone());
    for (right, wrong, link, cause) in cases {
        assert_refused(
            &machine.judge(&quote, &(firmware.clone() + &wrong)),
            link,
            cause,
        );
        all += &right;
    }
    assert!(machine.judge(&quote, &all).identity_checked());
}

#[test]
fn a_quote_counts_only_under_named_firmware() {
    let (machine, enclave) = (Machine::new(Product::Milan), digest("mrenclave", "e1", 32));
    let mut verifier = machine.chip.verifier(&[]);
    for _ in ["no enclave named", "one named"] {
        let verdict = verifier.verify(&machine.quote());
        assert_refused(&verdict, Link::Firmware, Cause::FirmwareNotNamed);
        verifier.expect_toml(enclave.as_bytes()).unwrap();
    }
    let other = enclave + &digest("measurement", "4e", 48);
    assert_refused(
        &machine.verify(&other),
        Link::Firmware,
        Cause::FirmwareMismatch,
    );
}

#[test]
fn the_signer_of_an_id_block_must_be_named() {
    let mut machine = Machine::new(Product::Milan);
    let report = &mut machine.chip.report;
    (
        report.id_key_digest,
        report.family_id[0],
        report.image_id[0],
        report.guest_svn,
    ) = ([0x1d; 48], 1, 2, 3);
    let (measurement, id_key) = (digest("measurement", "4d", 48), digest("id-key", "1d", 48));
    assert_refused(
        &machine.verify(&measurement),
        Link::Firmware,
        Cause::UntrustedSigner,
    );
    assert_refused(
        &machine.verify("min-guest-svn = 3"),
        Link::Firmware,
        Cause::FirmwareNotNamed,
    );
    assert_refused(
        &machine.verify(&digest("id-key", "1e", 48)),
        Link::Firmware,
        Cause::FirmwareMismatch,
    );
    let with_key = |more: &str| machine.verify(&(id_key.clone() + more));
    assert_verified(&with_key(
        "family-id = '01'\nimage-id = '02'\nmin-guest-svn = 3",
    ));
    assert_refused(
        &with_key("family-id = '02'"),
        Link::Firmware,
        Cause::FirmwareMismatch,
    );
    assert_refused(
        &with_key("image-id = '01'"),
        Link::Firmware,
        Cause::FirmwareMismatch,
    );
    assert_refused(
        &with_key("min-guest-svn = 4"),
        Link::Firmware,
        Cause::SvnTooOld,
    );

    // Anyone can certify a genuine ID key, and the sealing keys then follow theirs.
    machine.chip.report.author_key_digest = [0xa0; 48];
    assert_refused(
        &machine.verify(&id_key),
        Link::Firmware,
        Cause::UntrustedSigner,
    );
    let by_author = digest("author-key", "a0", 48) + &digest("mrenclave", "e1", 32);
    assert!(machine.verify(&by_author).identity_checked());
    assert_refused(
        &machine.verify(&digest("author-key", "a1", 48)),
        Link::Firmware,
        Cause::FirmwareMismatch,
    );
}

#[test]
fn a_signer_alone_names_the_firmware_or_the_enclave() {
    let mut machine = Machine::new(Product::Milan);
    let verify = |machine: &Machine, expectations: String| {
        let mut verifier = machine.chip.verifier(&[]);
        verifier.expect_toml(expectations.as_bytes()).unwrap();
        verifier.verify(&machine.quote())
    };
    let enclave = digest("mrsigner", "51", 32);
    machine.chip.report.id_key_digest = [0x1d; 48];
    assert_refused(
        &verify(&machine, enclave.clone()),
        Link::Firmware,
        Cause::FirmwareNotNamed,
    );
    assert!(verify(&machine, digest("id-key", "1d", 48) + &enclave).identity_checked());
    machine.chip.report.author_key_digest = [0xa0; 48];
    assert!(verify(&machine, digest("author-key", "a0", 48) + &enclave).identity_checked());

    // A bare report has no enclave whose sealed data the signer could open.
    let verifier = machine.verifier(&[&machine.chip.certificate()]);
    assert_verified(&verifier.verify(machine.chip.signed_report().as_bytes()));
}

/// CCF#6583
#[test]
fn only_vmpl_0_can_vouch_for_an_enclave() {
    let mut machine = Machine::new(Product::Milan);
    for (vmpl, cause) in [
        (1, Cause::NotVmpl0),
        (3, Cause::NotVmpl0),
        (u32::MAX, Cause::HostReport),
    ] {
        machine.chip.report.vmpl = vmpl;
        assert_refused(&machine.verify(""), Link::Vmpl, cause);
    }
}

#[test]
fn a_report_on_another_key_or_for_another_purpose_binds_nothing() {
    let mut machine = Machine::new(Product::Milan);
    let aik = ec_key(2).verifying_key().to_encoded_point(false);
    for data in [
        quote::aik_report_data(ec_key(4).verifying_key()),
        Purpose::Migration.report_data(aik.as_bytes()),
        Purpose::KeyService.report_data(aik.as_bytes()),
    ] {
        machine.chip.report.report_data = data;
        assert_refused(
            &machine.verify(""),
            Link::AttestationKey,
            Cause::KeyNotBound,
        );
    }
}

#[test]
fn debug_enclaves_and_the_simulator_need_allowing() {
    let mut machine = Machine::new(Product::Simulated);
    assert_refused(
        &machine.verify("allow-debug = true"),
        Link::Root,
        Cause::Simulated,
    );
    let verdict = machine.verify("allow-simulated = true");
    assert!(
        verdict
            .to_string()
            .contains("VERIFIED, on a SIMULATED machine")
    );
    machine.enclave.attributes.flags |= AttributeFlags::DEBUG.bits();
    assert_refused(
        &machine.verify("allow-simulated = true"),
        Link::Enclave,
        Cause::DebugEnclave,
    );
    assert_verified(&machine.verify("allow-simulated = true\nallow-debug = true"));
}

#[test]
fn a_change_anywhere_in_a_quote_is_refused_at_its_link() {
    let machine = Machine::new(Product::Milan).owned(1);
    let (quote, mut verifier) = (machine.quote(), machine.verifier(&[]));
    verifier.expect_toml(machine.owner().as_bytes()).unwrap();
    assert_verified(&verifier.verify(&quote));
    for at in (0..2077).filter(|at| {
        (at % 17 == 0 && *at != 2057) || (432..436).contains(at) || (1813..1817).contains(at)
    }) {
        let verdict = verifier.verify(&flipped(&quote, at));
        let link = match at {
            12..30 | 432..436 | 629..633 | 1813..1817 => Link::Format,
            532..629 => Link::AttestationKey,
            629..1813 => Link::ReportSignature,
            _ => Link::QuoteSignature,
        };
        let failed =
            |check: &nestedsgx_attest::Check| check.link == link && check.cause().is_some();
        assert!(verdict.checks().iter().any(failed), "byte {at}:\n{verdict}");
    }
    for size in 0..quote.len() {
        assert_refused(
            &verifier.verify(&quote[..size]),
            Link::Format,
            Cause::Malformed,
        );
    }
    assert_refused(
        &verifier.verify(&[&quote[..], &[1]].concat()),
        Link::Format,
        Cause::Malformed,
    );
}

#[test]
fn later_formats_are_named_and_unknown_unsigned_records_are_skipped() {
    let mut machine = Machine::new(Product::Milan);
    let with_record = |mut quote: Vec<u8>, kind: u16| {
        quote.extend(kind.to_le_bytes().into_iter().chain([1, 0, 0xaa]));
        let length = quote.len() as u32 - 436;
        quote[432..436].copy_from_slice(&length.to_le_bytes());
        quote
    };
    assert_verified(&machine.judge(&with_record(machine.quote(), 0x8001), ""));
    assert_refused(
        &machine.judge(&with_record(machine.quote(), 1), ""),
        Link::Format,
        Cause::Malformed,
    );
    machine.host_table.clear();
    assert_refused(
        &machine.judge(&with_record(machine.quote(), 5), ""),
        Link::Format,
        Cause::UnsupportedVersion,
    );
    let mut quote = machine.quote();
    quote[28] = 2;
    assert!(
        assert_refused(
            &machine.judge(&quote, ""),
            Link::Format,
            Cause::UnsupportedVersion
        )
        .contains("version 2")
    );
}

/// trustee#456
#[test]
fn an_operator_can_supply_what_the_host_did_not() {
    let mut machine = Machine::new(Product::Milan);
    let operators = std::mem::replace(&mut machine.host_table, vec![0; 4096]);
    let quote = machine.quote();
    assert_refused(
        &machine.judge(&quote, ""),
        Link::SigningCertificate,
        Cause::MissingCertificate,
    );
    assert_verified(&machine.verifier(&[&operators]).verify(&quote));

    let mut out = [0; quote::MAX_SIZE];
    let size = Quote::parse(&quote)
        .unwrap()
        .with_certificates(&CertTable::parse(&operators).unwrap(), &mut out);
    assert_verified(&machine.judge(&out[..size], ""));
}

#[test]
fn the_largest_policy_leaves_room_for_a_vcek_and_an_ask() {
    let mut machine = Machine::new(Product::Milan);
    // The sizes of AMD's largest certificates.
    machine.host_table = table(&[(ARK, &[1; 1639]), (ASK, &[2; 1683]), (VCEK, &[3; 1360])]);
    for (policy_size, root_fits) in [(1024, true), (policy::MAX_SIZE, false)] {
        machine.policy = Some(vec![0; policy_size]);
        let quote = machine.quote();
        let kept = Quote::parse(&quote).unwrap().certificates();
        assert_eq!(
            (kept.get(&VCEK), kept.get(&ASK)),
            (Some(&[3; 1360][..]), Some(&[2; 1683][..]))
        );
        assert_eq!(kept.get(&ARK).is_some(), root_fits);
    }
}

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn the_published_quote_of_unknown_firmware_is_refused() {
    let samples = Samples::reports();
    let quote = samples.read("../cases/unknown-firmware.quote");
    let mut verifier = Verifier::new();
    verifier.expectations.allow_simulated = true;
    assert_refused(
        &verifier.verify(&quote),
        Link::Firmware,
        Cause::FirmwareNotNamed,
    );
    verifier.expectations.measurement.push([0xee; 48]);
    assert_verified(&verifier.verify(&quote));
}

#[test]
fn a_key_digest_of_zeros_names_no_firmware() {
    let machine = Machine::new(Product::Milan);
    for name in ["id-key", "author-key"] {
        let mut verifier = machine.chip.verifier(&[]);
        verifier
            .expect_toml(digest(name, "00", 48).as_bytes())
            .unwrap();
        assert_refused(
            &verifier.verify(&machine.quote()),
            Link::Firmware,
            Cause::FirmwareNotNamed,
        );
    }
}

#[test]
fn a_signer_that_nobody_named_does_not_vouch_for_a_bare_report() {
    let mut machine = Machine::new(Product::Milan);
    machine.chip.report.id_key_digest = [0x1d; 48];
    let mut verifier = machine.chip.verifier(&[&machine.chip.certificate()]);
    verifier.expectations.author_key.push([0; 48]);
    let verdict = verifier.verify(machine.chip.signed_report().as_bytes());
    assert!(verdict.to_string().contains("not checked; the measurement"));
}

#[test]
fn the_mark_of_a_restore_has_no_content() {
    let mut quote = Machine::new(Product::Milan).quote();
    quote.truncate(1813);
    for (record, is_valid) in [(&[2, 0, 0, 0][..], true), (&[2, 0, 1, 0, 0], false)] {
        let mut quote = [&quote, record].concat();
        let size = quote.len() as u32 - 436;
        quote[432..436].copy_from_slice(&size.to_le_bytes());
        assert_eq!(Quote::parse(&quote).is_ok(), is_valid);
    }
}

#[test]
fn the_version_that_an_enclave_seals_to_is_held_to_the_platforms_levels() {
    let mut machine = Machine::new(Product::Genoa);
    machine.enclave.cpusvn[6] = 27;
    assert_eq!(machine.verify("").claims().unwrap().outdated, Some(false));
    assert_refused(
        &machine.verify("min-tcb = 'snp=28'"),
        Link::Tcb,
        Cause::TcbTooOld,
    );
    machine.enclave.cpusvn[6] = 26;
    assert_refused(&machine.verify(""), Link::Tcb, Cause::TcbTooOld);
    assert_eq!(
        machine
            .verify("allow-outdated = true")
            .claims()
            .unwrap()
            .outdated,
        Some(true)
    );

    let mut machine = Machine::new(Product::Genoa);
    (
        machine.chip.report.id_key_digest,
        machine.chip.report.guest_svn,
    ) = ([1; 48], 257);
    let least = |svn| format!("{}min-guest-svn = {svn}", digest("id-key", "01", 48));
    assert_verified(&machine.verify(&least(256)));
    assert_refused(
        &machine.verify(&least(257)),
        Link::Enclave,
        Cause::SvnTooOld,
    );
}

#[test]
fn a_sealing_root_needs_the_mitigation_that_its_platform_needs() {
    for (product, bit) in [
        (Product::Milan, 1),
        (Product::Genoa, 1),
        (Product::Turin, 0),
    ] {
        let mut machine = Machine::new(product);
        machine.root_mitigations = 1 << bit;
        assert_verified(&machine.verify(""));
        assert_eq!(machine.verify("").to_json()["root_mit_vector"], 1 << bit);
        for vector in [0, !(1 << bit)] {
            machine.root_mitigations = vector;
            assert_refused(&machine.verify(""), Link::Tcb, Cause::TcbTooOld);
            let allowed = machine.verify("allow-outdated = true");
            assert_eq!(allowed.claims().unwrap().outdated, Some(true));
        }
    }
}
