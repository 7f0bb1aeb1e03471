//! A migration's peer whose report says what no report of our own firmware can.

use nestedsgx_abi::protocol::migration::refusal::{PEER_EVIDENCE, PEER_FIRMWARE, PEER_SESSION};
use nestedsgx_attest::{Product, Tcb};
use nestedsgx_attest_core::cert_table::{ARK, ASK, VCEK};
use nestedsgx_attest_core::policy::{
    self, Draft, Permissions, Platform, Policy, Rule, SignedFirmware,
};
use nestedsgx_attest_core::verify::admit_peer;
use p384::pkcs8::EncodePublicKey;

use crate::authority::{Chip, ec_key};
use crate::table;

fn admit(firmware: Rule, change: impl FnOnce(&mut Chip)) -> Result<(), u32> {
    let platform = Rule::Platform(Platform {
        product: Product::Simulated,
        least_tcb: Tcb::default(),
    });
    let draft = Draft {
        number: 1,
        permissions: Permissions::EXPORT,
        rules: &[platform, firmware],
    };
    let (key, mut out) = (ec_key(3), [0; policy::MAX_SIZE]);
    let owner = p384::PublicKey::from(key.verifying_key()).to_public_key_der();
    let signed = draft.sign(
        &key,
        owner.unwrap().as_bytes().try_into().unwrap(),
        &mut out,
    );
    let policy = Policy::of_any_owner(signed.unwrap()).unwrap();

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
