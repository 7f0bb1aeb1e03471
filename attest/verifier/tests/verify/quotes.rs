//! Quotes, link by link.

use nestedsgx_abi::sgx::{AttributeFlags, ReportBody};
use nestedsgx_attest::{Cause, Link, Product, Verdict};
use nestedsgx_attest_core::cert_table::{ARK, ASK, CertTable, VCEK};
use nestedsgx_attest_core::policy::{self, Draft, Permissions};
use nestedsgx_attest_core::quote::{self, Contents, Quote};
use nestedsgx_attest_core::report_data::Purpose;
use p384::pkcs8::EncodePublicKey;
use zerocopy::{FromZeros, IntoBytes};

use crate::authority::{Chip, ec_key};
use crate::{assert_refused, assert_verified, flipped, table};

struct Machine {
    chip: Chip,
    enclave: ReportBody,
    policy: Option<Vec<u8>>,
    host_table: Vec<u8>,
    restored: bool,
}

/// A policy and its owner.
fn signed_policy(owner_seed: u8, number: u64) -> (Vec<u8>, [u8; 32]) {
    let key = ec_key(owner_seed);
    let spki = p384::PublicKey::from(key.verifying_key())
        .to_public_key_der()
        .unwrap();
    let draft = Draft {
        number,
        permissions: Permissions::EXPORT,
        rules: &[],
    };
    let mut out = [0; policy::MAX_SIZE];
    let signed = draft.sign(&key, spki.as_bytes().try_into().unwrap(), &mut out);
    (
        signed.unwrap().to_vec(),
        policy::key_digest(spki.as_bytes()),
    )
}

impl Machine {
    fn new(product: Product) -> Self {
        let mut chip = Chip::new(product);
        chip.report.report_data = quote::aik_report_data(ec_key(2).verifying_key());
        let mut enclave = ReportBody {
            mrenclave: [0xe1; 32],
            mrsigner: [0x51; 32],
            isvprodid: 7,
            isvsvn: 4,
            reportdata: [0xda; 64],
            cpusvn: [3, 2, 0, 0, 0, 0, 8, 9, 0, 1, 0, 0, 0, 0, 0, 0],
            ..ReportBody::new_zeroed()
        };
        enclave.attributes.flags = 5;
        Self {
            host_table: table(&[
                (ARK, &chip.root()),
                (ASK, &chip.intermediate()),
                (VCEK, &chip.certificate()),
            ]),
            chip,
            enclave,
            policy: None,
            restored: false,
        }
    }

    fn owned(mut self, number: u64) -> Self {
        let (policy, owner) = signed_policy(3, number);
        (self.policy, self.chip.report.host_data) = (Some(policy), owner);
        self
    }

    fn owner(&self) -> String {
        format!("owner = '{}'\n", hex::encode(self.chip.report.host_data))
    }

    fn quote(&self) -> Vec<u8> {
        let contents = Contents {
            report_body: self.enclave.as_bytes().try_into().unwrap(),
            snp_report: &self.chip.signed_report(),
            policy: self.policy.as_deref(),
            restored: self.restored,
            floors: Default::default(),
            certificates: CertTable::parse(&self.host_table).unwrap(),
        };
        let mut out = [0xff; quote::MAX_SIZE];
        let size = quote::encode(&contents, &ec_key(2), &mut out).unwrap();
        out[..size].to_vec()
    }

    fn judge(&self, quote: &[u8], expectations: &str) -> Verdict {
        let mut verifier = self.chip.verifier(&[]);
        if !expectations.is_empty() {
            verifier.expect_toml(expectations.as_bytes()).unwrap();
        }
        verifier.verify(quote)
    }

    fn verify(&self, expectations: &str) -> Verdict {
        self.judge(&self.quote(), expectations)
    }
}

fn digest(name: &str, byte: &str, size: usize) -> String {
    format!("{name} = '{}'\n", byte.repeat(size))
}

/// Stored quotes must verify in later releases, so this spells the layout out.
#[test]
fn the_layout_is_the_documented_one() {
    use p384::ecdsa::signature::Verifier;
    use sha2::{Digest, Sha384};

    let machine = Machine::new(Product::Milan).owned(1);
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
    assert_eq!(quote[2057..2059], [0, 0x80]);
    let signature = p384::ecdsa::Signature::from_slice(&quote[436..532]).unwrap();
    aik.verify(&[&quote[..432], &quote[532..2057]].concat(), &signature)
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
            cpusvn("0302000000000809ff"),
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
fn an_enclaves_identity_counts_only_under_named_firmware() {
    let (machine, enclave) = (Machine::new(Product::Milan), digest("mrenclave", "e1", 32));
    for named in [&enclave, &digest("mrsigner", "51", 32)] {
        assert_refused(
            &machine.verify(named),
            Link::Firmware,
            Cause::FirmwareNotNamed,
        );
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
fn a_machine_with_an_owner_needs_that_owner_named() {
    let mut machine = Machine::new(Product::Milan).owned(5);
    let owner = machine.owner();
    assert_refused(&machine.verify(""), Link::Owner, Cause::UntrustedOwner);
    assert_refused(
        &machine.verify(&digest("owner", "01", 32)),
        Link::Owner,
        Cause::UntrustedOwner,
    );
    assert_eq!(
        machine
            .verify(&format!("{owner}min-policy = 5"))
            .claims()
            .unwrap()
            .policy_number,
        Some(5)
    );
    assert_refused(
        &machine.verify(&format!("{owner}min-policy = 6")),
        Link::Owner,
        Cause::PolicyTooOld,
    );

    machine.policy = Some(signed_policy(4, 5).0);
    assert_refused(&machine.verify(&owner), Link::Owner, Cause::BadPolicy);
    // A policy can still be loaded later.
    machine.policy = None;
    assert_refused(&machine.verify(""), Link::Owner, Cause::UntrustedOwner);
    assert_refused(
        &machine.verify(&format!("{owner}min-policy = 1")),
        Link::Owner,
        Cause::PolicyTooOld,
    );
}

#[test]
fn a_newer_policy_cannot_be_spliced_into_a_quote() {
    let machine = Machine::new(Product::Milan).owned(5);
    let (mut quote, (newer, _)) = (machine.quote(), signed_policy(3, 6));
    quote[1817..][..newer.len()].copy_from_slice(&newer);
    assert_refused(
        &machine.judge(&quote, &machine.owner()),
        Link::QuoteSignature,
        Cause::BadQuoteSignature,
    );
}

#[test]
fn a_change_anywhere_in_a_quote_is_refused_at_its_link() {
    let machine = Machine::new(Product::Milan).owned(1);
    let (quote, mut verifier) = (machine.quote(), machine.chip.verifier(&[]));
    verifier.expect_toml(machine.owner().as_bytes()).unwrap();
    assert_verified(&verifier.verify(&quote));
    for at in
        (0..2057).filter(|at| at % 17 == 0 || (432..436).contains(at) || (1813..1817).contains(at))
    {
        let verdict = verifier.verify(&flipped(&quote, at));
        let link = match at {
            12..30 | 432..436 | 630..633 | 1813..1817 => Link::Format,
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
        &machine.judge(&with_record(machine.quote(), 2), ""),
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
    assert_verified(&machine.chip.verifier(&[&operators]).verify(&quote));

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
fn a_restored_enclave_is_shown_and_can_be_refused() {
    let mut machine = Machine::new(Product::Milan).owned(1);
    let strict = machine.owner() + "refuse-restored = true";
    let verdict = machine.verify(&strict);
    assert_verified(&verdict);
    assert_eq!(verdict.to_json()["enclave"]["restored"], false);
    assert!(!verdict.to_string().to_lowercase().contains("restored"));

    machine.restored = true;
    let verdict = machine.verify(&machine.owner());
    assert!(verdict.claims().unwrap().restored);
    assert_eq!(verdict.to_json()["enclave"]["restored"], true);
    assert!(verdict.to_string().contains("was RESTORED"));
    assert_refused(&machine.verify(&strict), Link::Enclave, Cause::Restored);

    // The record follows the policy's, and cannot be taken out.
    let mut quote = machine.quote();
    let at = 1813 + 4 + machine.policy.as_ref().unwrap().len();
    assert_eq!(quote[at..at + 4], [2, 0, 0, 0]);
    quote.drain(at..at + 4);
    let length = (quote.len() - 436) as u32;
    quote[432..436].copy_from_slice(&length.to_le_bytes());
    let verdict = machine.judge(&quote, &strict);
    assert_refused(&verdict, Link::QuoteSignature, Cause::BadQuoteSignature);
}
