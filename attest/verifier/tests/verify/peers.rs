//! A migration's peer whose report says what no report of our own firmware can.

use nestedsgx_abi::protocol::migration::refusal::{
    PEER_DEBUG, PEER_EVIDENCE, PEER_FIRMWARE, PEER_PLATFORM, PEER_ROOT, PEER_SESSION, PEER_TCB,
};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest::{PlatformFeatures, Product, Tcb};
use nestedsgx_attest_core::cert_table::{ARK, ASK, VCEK, VLEK};
use nestedsgx_attest_core::policy::{
    self, Draft, Permissions, Platform, Policy, Rule, SignedFirmware,
};
use nestedsgx_attest_core::verify::admit_peer;
use p384::pkcs8::EncodePublicKey;
use zerocopy::FromBytes;

use crate::authority::{Chip, ec_key};
use crate::samples::Samples;
use crate::table;

fn signed(product: Product, least_tcb: Tcb, rules: &[Rule]) -> Vec<u8> {
    let draft = Draft {
        number: 1,
        permissions: Permissions::EXPORT,
        rules: &[&[Rule::Platform(Platform { product, least_tcb })], rules].concat(),
    };
    let (key, mut out) = (ec_key(3), [0; policy::MAX_SIZE]);
    let owner = p384::PublicKey::from(key.verifying_key()).to_public_key_der();
    let signed = draft.sign(
        &key,
        owner.unwrap().as_bytes().try_into().unwrap(),
        &mut out,
    );
    signed.unwrap().to_vec()
}

fn admit(firmware: Rule, change: impl FnOnce(&mut Chip)) -> Result<(), u32> {
    admit_under(&[firmware], change)
}

fn admit_under(rules: &[Rule], change: impl FnOnce(&mut Chip)) -> Result<(), u32> {
    let policy = signed(Product::Simulated, Tcb::default(), rules);
    let policy = Policy::of_any_owner(&policy).unwrap();

    let mut chip = Chip::new(Product::Simulated);
    chip.report.host_data = policy.owner();
    change(&mut chip);
    let table = table(&[
        (VCEK, &chip.certificate()),
        (ASK, &chip.intermediate()),
        (ARK, &chip.root()),
    ]);
    admit_peer(&policy, &chip.signed_report(), &table, &[0; 64]).map(drop)
}

#[test]
fn a_peer_is_vmpl_0_under_no_author_key_and_with_short_certificates() {
    let firmware = Rule::Measurement([0x4d; 48]);
    assert_eq!(admit(firmware, |_| ()), Ok(()));
    assert_eq!(
        admit(firmware, |chip| chip.report.vmpl = 1),
        Err(PEER_SESSION)
    );
    assert_eq!(
        admit(firmware, |chip| chip.report.author_key_digest[0] = 1),
        Err(PEER_FIRMWARE)
    );
    assert_eq!(
        admit(firmware, |chip| chip.report.signature_algo = 2),
        Err(PEER_EVIDENCE)
    );
    assert_eq!(
        admit(firmware, |chip| chip.set("9", vec![0; 3600])),
        Err(PEER_EVIDENCE)
    );
}

#[test]
fn signed_firmware_must_have_a_signer_and_the_family_and_image_that_the_policy_names() {
    let rule = |signer: u8| {
        Rule::SignedFirmware(SignedFirmware {
            id_key_digest: [signer; 48],
            family_id: [0; 16],
            image_id: [0; 16],
            least_svn: 0.into(),
        })
    };
    assert_eq!(admit(rule(0), |_| ()), Err(PEER_FIRMWARE));
    let refused = Err(PEER_FIRMWARE);
    for (family, image, expected) in [(0, 0, Ok(())), (1, 0, refused), (0, 1, refused)] {
        let admitted = admit(rule(1), |Chip { report, .. }| {
            report.id_key_digest = [1; 48];
            (report.family_id[0], report.image_id[0]) = (family, image);
        });
        assert_eq!(admitted, expected);
    }
}

#[test]
fn a_peer_allows_neither_debugging_nor_a_migration_agent() {
    for bit in [18, 19] {
        let admitted = admit(Rule::Measurement([0x4d; 48]), |chip| {
            chip.report.policy.0 |= 1 << bit
        });
        assert_eq!(admitted, Err(PEER_DEBUG));
    }
}

#[test]
fn a_peers_host_has_every_feature_that_the_policy_requires() {
    let required = PlatformFeatures::SMT_OFF | PlatformFeatures::CIPHERTEXT_HIDING;
    let rules = [
        Rule::Measurement([0x4d; 48]),
        Rule::Features(required.bits()),
    ];
    let refused = Err(PEER_PLATFORM);
    for (info, expected) in [
        (0x10, Ok(())),
        (0xfe, Ok(())),
        (0x11, refused),
        (0xee, refused),
    ] {
        assert_eq!(
            admit_under(&rules, |chip| chip.report.platform_info = info),
            expected
        );
    }
}

#[test]
fn a_peer_is_on_a_listed_chip_if_the_policy_lists_any() {
    let [own, other] = [0xc1, 0xc2].map(|byte| Rule::Chip([byte; 64]));
    let firmware = Rule::Measurement([0x4d; 48]);
    for id in [[0xc1; 64], [0; 64]] {
        let admit = |rules: &[Rule]| admit_under(rules, |chip| chip.report.chip_id = id);
        assert_eq!(admit(&[firmware, other, own, other]), Ok(()));
        assert_eq!(admit(&[firmware, other]), Err(PEER_PLATFORM));
    }
}

#[test]
fn a_look_alike_of_venices_root_admits_no_peer() {
    let (chip, policy) = (
        Chip::new(Product::Venice),
        signed(Product::Venice, Tcb::default(), &[]),
    );
    let table = table(&[
        (VCEK, &chip.certificate()),
        (ASK, &chip.intermediate()),
        (ARK, &chip.root()),
    ]);
    let policy = Policy::of_any_owner(&policy).unwrap();
    assert_eq!(
        admit_peer(&policy, &chip.signed_report(), &table, &[0; 64]),
        Err(PEER_EVIDENCE)
    );
}

/// No policy of ours names these guests' firmware, which is the check after the TCB's.
#[test]
#[cfg_attr(not(has_snp_reports), ignore = "built without ../shared/snp-reports")]
fn a_real_outdated_peer_passes_only_a_policy_that_names_its_levels() {
    let samples = Samples::reports();
    for sample in samples
        .all()
        .iter()
        .filter(|one| one.expected["debug"] == false)
    {
        let report = AttestationReport::read_from_bytes(&sample.report).unwrap();
        let product = Product::from_name(sample.expected["product"].as_str().unwrap()).unwrap();
        let guid = if sample.expected["signing_key"] == "vlek" {
            VLEK
        } else {
            VCEK
        };
        let admit = |product, least| {
            let policy = signed(product, least, &[]);
            let policy = Policy::of_any_owner(&policy).unwrap();
            admit_peer(
                &policy,
                &report,
                &table(&[(guid, &sample.signing)]),
                &[0; 64],
            )
        };
        assert_eq!(admit(product, Tcb::default()), Err(PEER_TCB));
        assert_eq!(
            admit(product, product.tcb(report.reported_tcb)),
            Err(PEER_FIRMWARE)
        );
        assert_eq!(admit(Product::Simulated, Tcb::default()), Err(PEER_ROOT));
    }
}
