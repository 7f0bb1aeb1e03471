//! Chains and bare reports that no real sample has.

use nestedsgx_abi::snp_report::GuestPolicy;
use nestedsgx_attest::{Cause, Collateral, Link, Product, Verifier};
use nestedsgx_attest_core::cert_table;
use nestedsgx_attest_core::verify::roots::Root;
use nestedsgx_attest_core::verify::{Anchors, Certificate, RevocationList};
use serde_json::json;
use zerocopy::IntoBytes;

use crate::authority::{Chip, INTERMEDIATE_SERIAL, NOW, VALID};
use crate::{assert_refused, assert_verified, flipped};

/// snpguest#159
#[test]
fn a_wrong_or_missing_chip_id_is_refused() {
    for product in [Product::Milan, Product::Turin] {
        for at in [0, 7, 63] {
            let mut chip = Chip::new(product);
            chip.report.chip_id[at] ^= 1;
            assert_refused(&chip.verify(), Link::ChipId, Cause::ChipIdMismatch);
        }
        let mut chip = Chip::new(product);
        chip.remove("4");
        assert_refused(&chip.verify(), Link::ChipId, Cause::BadCertificate);
    }
}

/// snpguest#159
#[test]
fn a_missing_or_different_tcb_extension_is_refused() {
    for arc in ["3.1", "3.2", "3.3", "3.8", "3.9"] {
        let mut chip = Chip::new(Product::Turin);
        chip.set(arc, vec![2, 1, 9]);
        assert_refused(&chip.verify(), Link::CertificateTcb, Cause::TcbMismatch);
        chip.remove(arc);
        assert_refused(&chip.verify(), Link::CertificateTcb, Cause::BadCertificate);
    }
}

/// snpguest#159, attestation-service#131
#[test]
fn a_chip_id_may_be_raw_or_wrapped_and_begin_like_der() {
    for product in [Product::Genoa, Product::Turin] {
        let size = product.chip_id_size() as u8;
        for tag in [0x02, 0x04] {
            let mut id = vec![0x77; size.into()];
            (id[0], id[1]) = (tag, size - 2);
            let mut chip = Chip::new(product);
            chip.set_id(&id);
            assert_verified(&chip.verify());
            chip.set("4", [&[0x04, size], &id[..]].concat());
            assert_verified(&chip.verify());
        }
    }
}

/// snpguest#159
#[test]
fn a_masked_chip_id_is_accepted() {
    let mut chip = Chip::new(Product::Milan);
    chip.report.chip_id = [0; 64];
    assert_verified(&chip.verify());
}

/// snpguest#89, sev#307
#[test]
fn the_chain_and_not_the_version_decides_the_tcb_layout() {
    let levels = json!({"bootloader": 3, "tee": 2, "snp": 200, "microcode": 115});
    for version in 2..=6 {
        for product in [Product::Milan, Product::Turin] {
            let (mut chip, mut levels) = (Chip::new(product), levels.clone());
            chip.report.version = version;
            if version == 2 {
                chip.report.cpuid = [0; 3];
            }
            if product == Product::Turin {
                levels["fmc"] = 1.into();
            }
            // Only the original bytes would still verify with this.
            chip.report.reserved_280[4] = 1;
            let verdict = chip.verify();
            assert_verified(&verdict);
            assert_eq!(verdict.to_json()["product"], product.name());
            assert_eq!(verdict.to_json()["reported_tcb"], levels);
        }
    }
}

/// sev#312
#[test]
fn version_5_fields_are_shown_and_other_versions_are_named() {
    let mut chip = Chip::new(Product::Genoa);
    let bytes = chip.report.as_mut_bytes();
    (bytes[0], bytes[0x40], bytes[0x1f8], bytes[0x200]) = (5, 0xa0, 0x0b, 0x0f);
    let verdict = chip.verify();
    assert_verified(&verdict);
    let json = verdict.to_json();
    let shown =
        ["platform_info", "launch_mit_vector", "current_mit_vector"].map(|name| json[name].clone());
    assert_eq!(shown, [0xa0, 0x0b, 0x0f]);
    assert!(
        verdict
            .to_string()
            .contains("flags 0xa0, mitigation vector 0xb at launch and 0xf now")
    );

    for version in [1, 7] {
        chip.report.version = version;
        let message = assert_refused(&chip.verify(), Link::Format, Cause::UnsupportedVersion);
        assert!(
            message.contains(&format!("has version {version}")),
            "{message}"
        );
    }
}

/// go-sev-guest#103, go-sev-guest#115
#[test]
fn steppings_are_never_compared() {
    let mut chip = Chip::new(Product::Genoa);
    for name in ["Genoa", "Genoa-B0", "Genoa-B2"] {
        chip.set_text("2", name);
        assert_verified(&chip.verify());
    }
    chip.set_text("2", "Milan-B0");
    assert_refused(&chip.verify(), Link::SigningCertificate, Cause::WrongIssuer);
}

#[test]
fn a_vcek_and_a_vlek_do_not_stand_in_for_each_other() {
    let mut chip = Chip::new(Product::Milan);
    chip.report.key_info = 1 << 2;
    assert_refused(
        &chip.verify(),
        Link::SigningCertificate,
        Cause::MissingCertificate,
    );
    let mut chip = Chip::new(Product::Milan).with_vlek();
    chip.report.key_info = 0;
    assert_refused(
        &chip.verify(),
        Link::SigningCertificate,
        Cause::MissingCertificate,
    );
    chip.report.key_info = 7 << 2;
    assert_refused(
        &chip.verify(),
        Link::ReportSignature,
        Cause::BadReportSignature,
    );
}

#[test]
fn an_intermediate_that_is_not_built_in_is_asked_for() {
    let verdict = Chip::new(Product::Milan).with_vlek().verify();
    assert_refused(&verdict, Link::Intermediate, Cause::MissingCertificate);
}

#[test]
fn a_certificate_that_holds_a_tables_guid_is_not_taken_for_a_table() {
    let mut chip = Chip::new(Product::Milan);
    for offset in 0..24 {
        chip.set("9", [&vec![1; offset][..], &cert_table::VCEK].concat());
        assert_verified(&chip.verify());
    }
}

/// snpguest#130
#[test]
fn a_revoked_intermediate_is_refused_even_by_a_stale_list() {
    let chip = Chip::new(Product::Milan);
    let verify = |serial, next_update, required| {
        let mut verifier = chip.verifier(&[
            &chip.certificate(),
            &chip.revocation_list(serial, next_update),
        ]);
        verifier.require_crl = required;
        verifier.verify(chip.signed_report().as_bytes())
    };
    for next_update in [NOW - 1, NOW] {
        assert_refused(
            &verify(INTERMEDIATE_SERIAL, next_update, false),
            Link::Revocation,
            Cause::Revoked,
        );
        assert_verified(&verify(7, next_update, false));
    }
    assert_verified(&verify(7, NOW, true));
    assert_refused(
        &verify(7, NOW - 1, true),
        Link::Revocation,
        Cause::NoRevocationList,
    );
}

#[test]
fn a_list_counts_only_with_the_roots_signature_and_for_its_own_certificates() {
    let chip = Chip::new(Product::Milan);
    let list = chip.revocation_list(0, NOW);
    let verifier = chip.verifier(&[&chip.certificate(), &flipped(&list, list.len() - 1)]);
    let verdict = verifier.verify(chip.signed_report().as_bytes());
    assert_refused(&verdict, Link::Revocation, Cause::BadRevocationList);

    // Every VCEK has the serial number 0, from another issuer.
    let vcek = Certificate::from_der(&chip.certificate()).unwrap();
    assert!(!RevocationList::from_der(&list).unwrap().revokes(&vcek));
}

#[test]
fn a_chain_holds_from_its_first_second_to_its_last() {
    let chip = Chip::new(Product::Milan);
    let at = |time| {
        let mut verifier = chip.verifier(&[&chip.certificate()]);
        verifier.at = Some(time);
        verifier.verify(chip.signed_report().as_bytes())
    };
    let [first, last] = VALID;
    assert_refused(&at(first - 1), Link::Validity, Cause::NotYetValid);
    assert_verified(&at(first));
    assert_verified(&at(last));
    assert_refused(&at(last + 1), Link::Validity, Cause::Expired);
}

#[test]
fn another_products_root_beside_a_chain_is_refused() {
    let (milan, genoa) = (Chip::new(Product::Milan), Chip::new(Product::Genoa));
    let (ours, theirs, intermediate) = (milan.root(), genoa.root_with_key(1), milan.intermediate());
    let roots = [
        Root {
            product: Product::Milan,
            certificate: &ours,
            intermediates: &[&intermediate],
        },
        Root {
            product: Product::Genoa,
            certificate: &theirs,
            intermediates: &[],
        },
    ];
    let mut verifier = Verifier::with_anchors(Anchors::new(&roots).unwrap());
    verifier.at = Some(NOW);
    for bytes in [&theirs, &intermediate, &milan.certificate()] {
        verifier
            .collateral
            .extend(Collateral::parse(bytes).unwrap());
    }
    let verdict = verifier.verify(milan.signed_report().as_bytes());
    assert_refused(&verdict, Link::Intermediate, Cause::WrongIssuer);
}

#[test]
fn a_certificate_names_one_algorithm_inside_and_outside_what_is_signed() {
    let chip = Chip::new(Product::Milan);
    let issuer = Certificate::from_der(&chip.intermediate()).unwrap();
    let is_signed = |der: &[u8]| Certificate::from_der(der).unwrap().is_signed_by(&issuer);
    assert!(is_signed(&chip.certificate()));
    assert!(!is_signed(&chip.certificate_that_claims_pkcs1()));
}

/// CCF#6583
#[test]
fn a_bare_report_may_be_from_any_guest_level_but_not_from_the_host() {
    let mut chip = Chip::new(Product::Milan);
    for vmpl in 0..4 {
        chip.report.vmpl = vmpl;
        assert_eq!(chip.verify().claims().unwrap().snp_report.vmpl, vmpl);
    }
    for vmpl in [4, u32::MAX] {
        chip.report.vmpl = vmpl;
        assert_refused(&chip.verify(), Link::Vmpl, Cause::HostReport);
    }
}

#[test]
fn a_guest_that_allows_a_migration_agent_is_refused() {
    let mut chip = Chip::new(Product::Milan);
    chip.report.policy = GuestPolicy(0x70000);
    assert_refused(&chip.verify(), Link::GuestPolicy, Cause::MigrationAgent);
}

#[test]
fn the_least_tcb_holds_for_each_component_and_at_launch() {
    let mut chip = Chip::new(Product::Turin);
    let verify = |chip: &Chip, least| {
        let mut verifier = chip.verifier(&[&chip.certificate()]);
        verifier.expect("min-tcb", &[least]).unwrap();
        verifier.verify(chip.signed_report().as_bytes())
    };
    let exact = "fmc=1,bootloader=3,tee=2,snp=200,microcode=115";
    assert_verified(&verify(&chip, exact));
    assert_verified(&verify(&Chip::new(Product::Milan), exact));
    for least in ["fmc=2", "bootloader=4", "tee=3", "snp=201", "microcode=116"] {
        assert_refused(&verify(&chip, least), Link::Tcb, Cause::TcbTooOld);
    }
    chip.report.launch_tcb.0[7] -= 1;
    assert!(assert_refused(&verify(&chip, exact), Link::Tcb, Cause::TcbTooOld).contains("launch"));
}

#[test]
fn a_bare_report_meets_a_guests_expectations_and_no_enclaves() {
    let mut chip = Chip::new(Product::Milan);
    (chip.report.report_data[0], chip.report.host_data) = (0xab, [5; 32]);
    let verify = |name, value: &str| {
        let mut verifier = chip.verifier(&[&chip.certificate()]);
        verifier.expect(name, &[value]).unwrap();
        verifier.verify(chip.signed_report().as_bytes())
    };
    assert!(verify("measurement", &"4D".repeat(48)).identity_checked());
    assert_verified(&verify("report-data", "ab"));
    assert_verified(&verify("owner", &"05".repeat(32)));
    for (name, value, link, cause) in [
        (
            "measurement",
            "00".repeat(48),
            Link::Firmware,
            Cause::FirmwareMismatch,
        ),
        (
            "report-data",
            "ab01".into(),
            Link::ReportData,
            Cause::ReportDataMismatch,
        ),
        ("owner", "06".repeat(32), Link::Owner, Cause::UntrustedOwner),
        ("min-policy", "0".into(), Link::Owner, Cause::PolicyTooOld),
        (
            "mrenclave",
            "00".repeat(32),
            Link::Identity,
            Cause::NotAnEnclave,
        ),
        ("min-svn", "0".into(), Link::Identity, Cause::NotAnEnclave),
    ] {
        assert_refused(&verify(name, &value), link, cause);
    }
}
