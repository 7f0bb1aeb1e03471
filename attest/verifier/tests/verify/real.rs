//! Reports from AMD's hardware.

use nestedsgx_attest::{Cause, Collateral, Link, Outcome, Product};
use zerocopy::IntoBytes;

use crate::authority::Chip;
use crate::samples::Samples;
use crate::{assert_refused, assert_verified, flipped, outcome};

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn every_report_verifies_with_its_expected_values() {
    let samples = Samples::reports();
    for sample in samples.all() {
        let mut verifier = sample.verifier(&[]);
        verifier.collateral = Collateral::load(&sample.folder).unwrap();
        let verdict = verifier.verify(&sample.report);
        assert_verified(&verdict);
        let json = verdict.to_json();
        for (name, value) in sample.expected.as_object().unwrap() {
            if !name.ends_with("_unix") {
                assert_eq!(&json[name], value, "{name} in {}", sample.folder.display());
            }
        }
        assert!(verdict.to_string().contains("identity was NOT checked"));
        // The built-in roots and intermediates are the genuine ones.
        assert_verified(&sample.verify_with(&[&sample.signing]));
    }
}

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_change_to_any_byte_of_a_report_is_refused() {
    let samples = Samples::reports();
    for (index, sample) in samples.all().iter().enumerate() {
        let verifier = sample.with_chain();
        // Each offset is tried, on one sample in eight.
        for at in (index % 8..sample.report.len()).step_by(8) {
            let verdict = verifier.verify(&flipped(&sample.report, at));
            if (1..4).contains(&at) {
                assert_refused(&verdict, Link::Format, Cause::UnsupportedVersion);
            } else if (0x180..0x188).contains(&at) || (0x1a0..0x1e0).contains(&at) {
                // The TCB or the chip ID may fail before the signature does.
                let signature = outcome(&verdict, Link::ReportSignature);
                assert_eq!(signature, Some(Outcome::Fail(Cause::BadReportSignature)));
            } else {
                assert_refused(&verdict, Link::ReportSignature, Cause::BadReportSignature);
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_change_to_any_byte_of_a_certificate_is_refused() {
    let samples = Samples::reports();
    let sample = samples.get("milan-v2-virtee");
    let chain = [&sample.root, &sample.intermediate, &sample.signing];
    let links = [Link::Root, Link::Intermediate, Link::SigningCertificate];
    for (which, link) in links.into_iter().enumerate() {
        let size = chain[which].len();
        // Every byte around the outer algorithm, which no signature covers, and a spread of the rest.
        for at in (0..size).filter(|at| at % 23 == 0 || (size - 600..size - 508).contains(at)) {
            let Ok(altered) = Collateral::parse(&flipped(chain[which], at)) else {
                continue;
            };
            let mut others = chain.map(Vec::as_slice).to_vec();
            others.remove(which);
            let mut verifier = sample.verifier(&others);
            verifier.collateral.extend(altered);
            let verdict = verifier.verify(&sample.report);
            assert!(!verdict.verified(), "byte {at} of certificate {which}");
            if at >= size - 512 {
                assert_refused(&verdict, link, Cause::BadCertificate);
            }
        }
    }
}

#[test]
fn a_look_alike_root_is_refused() {
    let chip = Chip::new(Product::Milan);
    let (root, intermediate, vcek) = (chip.root(), chip.intermediate(), chip.certificate());
    let verify = |certificates: &[&[u8]]| {
        let mut verifier = nestedsgx_attest::Verifier::new();
        verifier.expectations.allow_simulated = true;
        verifier.collateral = Collateral::parse(&certificates.concat()).unwrap();
        verifier.verify(chip.signed_report().as_bytes())
    };
    assert_refused(
        &verify(&[&root, &intermediate, &vcek]),
        Link::Root,
        Cause::UnknownRoot,
    );
    // The names are AMD's to the byte, so only a signature can tell.
    assert_refused(
        &verify(&[&intermediate, &vcek]),
        Link::Intermediate,
        Cause::BadCertificate,
    );
    assert_refused(
        &verify(&[&vcek]),
        Link::SigningCertificate,
        Cause::BadCertificate,
    );
}

/// snpguest#57
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn certificates_verify_with_and_without_the_pss_trailer_field() {
    let samples = Samples::reports();
    for (name, has_field) in [("milan-v2-virtee", true), ("turin-v5-oak", false)] {
        let sample = samples.get(name);
        let trailer = [0xa3, 3, 2, 1, 1];
        assert_eq!(sample.signing.windows(5).any(|at| at == trailer), has_field);
        assert_verified(&sample.with_chain().verify(&sample.report));
    }
}

/// snpguest#109
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_vcek_beside_another_products_chain_is_refused_at_that_link() {
    let samples = Samples::reports();
    let (turin, genoa) = (samples.get("turin-v5-oak"), samples.get("genoa-v5-oak"));
    let verdict = turin.verify_with(&[&genoa.root, &genoa.intermediate, &turin.signing]);
    let message = assert_refused(&verdict, Link::SigningCertificate, Cause::WrongIssuer);
    assert!(
        message.contains("SEV-Turin") && message.contains("SEV-Genoa"),
        "{message}"
    );

    let verdict = turin.verify_with(&[&genoa.root, &turin.intermediate, &turin.signing]);
    assert_refused(&verdict, Link::Intermediate, Cause::WrongIssuer);
}

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn one_heap_of_certificates_serves_a_mixed_fleet() {
    let samples = Samples::reports();
    let all = samples.all();
    let heap: Vec<&[u8]> = all
        .iter()
        .flat_map(|one| [&one.root[..], &one.intermediate, &one.signing])
        .collect();
    for sample in &all {
        assert_verified(&sample.verify_with(&heap));
    }
}

/// go-sev-guest#72, AMDSEV#274
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn the_vcek_is_checked_against_the_reported_tcb() {
    let samples = Samples::reports();
    let (sample, other) = (samples.get("milan-v2-trustee"), samples.get("milan-v3-oak"));
    assert_ne!(
        sample.expected["current_tcb"],
        sample.expected["reported_tcb"]
    );
    assert_verified(&sample.with_chain().verify(&sample.report));

    let verdict = other.verifier(&[&other.signing]).verify(&sample.report);
    let message = assert_refused(&verdict, Link::CertificateTcb, Cause::TcbMismatch);
    for tcb in [
        "snp=24,microcode=219",
        "snp=8,microcode=115",
        "snp=8,microcode=206",
    ] {
        assert!(message.contains(tcb), "{message}");
    }
}

/// go-sev-guest#44
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_chain_holds_from_its_first_second_to_its_last() {
    let samples = Samples::reports();
    for sample in samples.all() {
        let (first, last) = (
            sample.time("chain_not_before_unix"),
            sample.time("chain_not_after_unix"),
        );
        let mut verifier = sample.with_chain();
        let mut at = |time| {
            verifier.at = Some(time);
            verifier.verify(&sample.report)
        };
        let message = assert_refused(&at(first - 1), Link::Validity, Cause::NotYetValid);
        assert!(message.contains(&first.to_string()) && message.contains(&(first - 1).to_string()));
        assert_verified(&at(first));
        assert_verified(&at(last));
        assert_refused(&at(last + 1), Link::Validity, Cause::Expired);
    }
}

/// snpguest#130
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn amds_revocation_lists_are_checked() {
    let samples = Samples::reports();
    let (milan, genoa) = (samples.get("milan-v2-enarx"), samples.get("genoa-v5-oak"));
    let current = samples.read("milan-v2-enarx/crl.der");
    let stale = samples.read("amd-crls/genoa-2022-10-31.der");

    let verdict = milan.verify_with(&[&milan.signing, &current, &stale]);
    assert_eq!(outcome(&verdict, Link::Revocation), Some(Outcome::Pass));
    let verdict = genoa.verify_with(&[&genoa.signing, &stale]);
    assert_verified(&verdict);
    assert!(verdict.to_string().contains("the revocation list is stale"));
    let verdict = genoa.verify_with(&[&genoa.signing]);
    assert!(verdict.to_string().contains("there is no revocation list"));

    for list in [&stale, &flipped(&current, current.len() - 1)] {
        let verdict = milan.verify_with(&[&milan.signing, list]);
        assert_refused(&verdict, Link::Revocation, Cause::BadRevocationList);
    }
}

#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_debug_guest_needs_allowing() {
    let samples = Samples::reports();
    let sample = samples.get("milan-v2-go-sev-guest");
    let mut verifier = sample.with_chain();
    verifier.expectations.allow_debug = false;
    assert_refused(
        &verifier.verify(&sample.report),
        Link::GuestPolicy,
        Cause::DebugGuest,
    );
}
