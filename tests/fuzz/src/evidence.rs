//! Evidence, as a relying party and a migration's peer read it. An input's first byte chooses a
//! [`Form`]. Some forms are signed after mutation, as whoever holds that key could do.

use crate::authority::{Chip, NOW, ec_key};
use crate::rig::chip;
use crate::script::{choice, pick};
use crate::{Target, heap};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest::{Collateral, Product, Verdict, Verifier};
use nestedsgx_attest_core::cert_table::CertTable;
use nestedsgx_attest_core::policy::{self, Draft, Permissions, Platform, Policy, Rule};
use nestedsgx_attest_core::product::Tcb;
use nestedsgx_attest_core::quote::{self, Contents, Quote};
use nestedsgx_attest_core::verify::{Anchors, admit_peer};
use p384::ecdsa::{Signature, SigningKey, signature::Signer};
use p384::pkcs8::EncodePublicKey;
use std::sync::LazyLock;
use zerocopy::{FromBytes, IntoBytes};

pub const TARGET: Target = Target { run, seeds };

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// A quote or a report, in any encoding.
    Evidence,
    /// Certificates and revocation lists, in any encoding.
    Collateral,
    /// The certificate table of a migration's peer.
    Table,
    /// A policy without its signature.
    Policy,
    /// The signed part of an SNP report, then an enclave's report, which make a quote.
    Claims,
    /// The values of a signing certificate's extensions, each after its length.
    Extensions,
    /// A relying party's expectations in TOML.
    Settings,
}

const FORMS: [Form; 7] = [
    Form::Evidence,
    Form::Collateral,
    Form::Table,
    Form::Policy,
    Form::Claims,
    Form::Extensions,
    Form::Settings,
];

const QUOTE: &[u8] = include_bytes!("../../../attest/samples/quote.bin");
const EXPECTED: &[u8] = include_bytes!("../../../attest/samples/expected.toml");
const SIGNED_BYTES: usize = 0x2a0;
const ARCS: [&str; 8] = ["2", "3.1", "3.2", "3.3", "3.8", "3.9", "4", "5"];
/// What svsm/src/boot.rs has beside the monitor's own, less a call on the fleet.
const FIRMWARE_HEAP: isize = (2 << 20) - (1 << 20);

/// What the inputs do not replace.
struct Fixed {
    /// It expects the sample.
    verifier: Verifier,
    /// It trusts the test authority's Turin chip, and expects the sample's enclave.
    authority: Verifier,
    owner: SigningKey,
    policy: Vec<u8>,
    report: AttestationReport,
    table: Vec<u8>,
}

static FIXED: LazyLock<Fixed> = LazyLock::new(|| {
    let mut verifier = Verifier::new();
    verifier.expect_toml(EXPECTED).unwrap();
    verifier.at = Some(NOW);
    let turin = Chip::new(Product::Turin);
    let mut authority = turin.verifier(&[&turin.certificate()]);
    authority.expectations = verifier.expectations.clone();
    authority.expectations.owner.clear();
    authority.expectations.min_policy = None;
    authority.expectations.min_tcb = Some(Product::Turin.tcb(turin.report.reported_tcb));

    let owner = ec_key(3);
    let public = p384::PublicKey::from(owner.verifying_key()).to_public_key_der();
    let public: policy::PublicKey = public.unwrap().as_bytes().try_into().unwrap();
    let mut settings = nestedsgx_amd_sp::Settings::new([1; 32]);
    settings.host_data = policy::key_digest(&public);
    let mut table = [0; 0x4000];
    let peer = chip::Chip::new(settings, &chip::LAUNCH);
    let report = peer.report(&[0; 64], Some(&mut table)).unwrap();
    let draft = Draft {
        number: 1,
        permissions: Permissions::all(),
        rules: &[
            Rule::Measurement(report.measurement),
            Rule::SignedFirmware(zerocopy::transmute!([1u8; 84])),
            Rule::Platform(Platform {
                product: Product::Simulated,
                least_tcb: Tcb::default(),
            }),
            Rule::Revoked([1; 32]),
            Rule::KeyService(public),
            Rule::Features(report.platform_features().bits()),
            Rule::Chip(report.chip_id),
        ],
    };
    let policy = (draft.sign(&owner, &public, &mut [0; policy::MAX_SIZE])).map(<[u8]>::to_vec);
    let used = table.iter().rposition(|&byte| byte != 0).unwrap() + 8;
    Fixed {
        verifier,
        authority,
        owner,
        policy: policy.unwrap(),
        report,
        table: table[..used].into(),
    }
});

fn shown(verdict: &Verdict) -> bool {
    assert!(!verdict.to_string().contains('\x1b'), "{verdict}");
    assert_eq!(verdict.to_json()["verified"], verdict.verified());
    verdict.verified()
}

fn run(input: &[u8]) -> bool {
    let Some((&form, bytes)) = input.split_first() else {
        return false;
    };
    match pick(&FORMS, form) {
        Form::Evidence => evidence(bytes),
        Form::Collateral => collateral(bytes),
        Form::Table => {
            static POLICY: LazyLock<Policy> =
                LazyLock::new(|| Policy::of_any_owner(&FIXED.policy).unwrap());
            admits(&POLICY, bytes)
        }
        Form::Policy => {
            let signature: Signature = FIXED.owner.sign(bytes);
            let signed = [bytes, &signature.to_bytes()].concat();
            Policy::of_any_owner(&signed).is_ok_and(|policy| admits(&policy, &FIXED.table))
        }
        Form::Claims => claims(bytes).unwrap_or(false),
        Form::Extensions => extensions(bytes),
        Form::Settings => Verifier::with_anchors(Anchors::new(&[]).unwrap())
            .expect_toml(bytes)
            .map_err(|error| error.to_string())
            .is_ok(),
    }
}

/// Only what the sample says may be accepted.
fn evidence(bytes: &[u8]) -> bool {
    let verdict = FIXED.verifier.verify(bytes);
    if let Ok(claims) = verdict.claims() {
        let sample = Quote::parse(QUOTE).unwrap();
        assert_eq!(claims.snp_report.as_bytes(), sample.snp_report().as_bytes());
        assert_eq!(claims.enclave.unwrap().as_bytes(), sample.report_body());
        assert_eq!(claims.restored, sample.is_restored());
    }
    shown(&verdict)
}

fn collateral(bytes: &[u8]) -> bool {
    let Ok(found) = Collateral::parse(bytes).map_err(|error| error.to_string()) else {
        return false;
    };
    for one in &found.certificates {
        let _ = (one.role(), one.validity(), one.key_digest(), one.chip_id());
        let _ = (one.name(), one.provider(), one.product());
        let _ = (one.tcb(Product::Turin), one.is_signed_by(one));
        for list in &found.revocation_lists {
            let _ = (list.period(), list.issuer_name());
            let _ = (list.is_signed_by(one), list.revokes(one));
        }
    }
    true
}

fn admits(policy: &Policy, table: &[u8]) -> bool {
    if let Ok(table) = CertTable::parse(table) {
        let mut out = [0; quote::MAX_SIZE];
        let size = (Quote::parse(QUOTE).unwrap()).with_certificates(&table, &mut out);
        Quote::parse(&out[..size]).unwrap();
    }
    let report = &FIXED.report;
    heap::within(FIRMWARE_HEAP, || {
        admit_peer(policy, report, table, &[0; 64])
    })
    .is_ok()
}

fn claims(bytes: &[u8]) -> Option<bool> {
    static AIK: LazyLock<SigningKey> = LazyLock::new(|| ec_key(2));
    let (signed, rest) = bytes.split_at_checked(SIGNED_BYTES)?;
    let (report_body, policy) = rest.split_first_chunk()?;
    let mut chip = Chip::new(Product::Turin);
    chip.report.as_mut_bytes()[..SIGNED_BYTES].copy_from_slice(signed);
    let contents = Contents {
        report_body,
        snp_report: &chip.signed_report(),
        policy: Some(policy).filter(|policy| !policy.is_empty()),
        restored: false,
        floors: Default::default(),
        root_mitigations: chip.report.launch_mit_vector,
        certificates: CertTable::default(),
    };
    shown(&FIXED.authority.verify(contents.snp_report.as_bytes()));
    let mut out = [0; quote::MAX_SIZE];
    let size = quote::encode(&contents, &AIK, &mut out).ok()?;
    Some(shown(&FIXED.authority.verify(&out[..size])))
}

fn extensions(mut bytes: &[u8]) -> bool {
    let mut chip = Chip::new(Product::Turin);
    for arc in ARCS {
        let (length, rest) = u8::read_from_prefix(bytes).unwrap_or((0, &[]));
        let value;
        (value, bytes) = rest.split_at(rest.len().min(length.into()));
        match value {
            [] => chip.remove(arc),
            _ => chip.set(arc, value.into()),
        }
    }
    shown(&chip.verify())
}

fn seeds() -> Vec<Vec<u8>> {
    let (chip, sample) = (Chip::new(Product::Turin), Quote::parse(QUOTE).unwrap());
    let launch = sample.snp_report();
    let report = AttestationReport {
        report_data: quote::aik_report_data(ec_key(2).verifying_key()),
        measurement: launch.measurement,
        id_key_digest: launch.id_key_digest,
        guest_svn: launch.guest_svn,
        ..chip.report
    };
    // The enclave seals to this chip's TCB.
    let body = [&report.committed_tcb.0, &sample.report_body()[8..]].concat();
    let claims = [&report.as_bytes()[..SIGNED_BYTES], &body].concat();
    let value = |arc: &str| {
        let found = chip.extensions.iter().find(|(own, _)| *own == arc);
        found.map_or(vec![0], |(_, it)| [&[it.len() as u8], &it[..]].concat())
    };
    let hex: Vec<_> = QUOTE.iter().map(|byte| format!("{byte:02x}")).collect();
    let der = [
        chip.root(),
        chip.certificate(),
        chip.revocation_list(1, NOW),
    ];
    let pem = x509_cert::der::pem::encode_string("CERTIFICATE", Default::default(), &der[1]);
    let open_enclave = [&[1, 0, 0, 0, 2, 0, 0, 0], &QUOTE.len().to_le_bytes(), QUOTE].concat();
    let seeds: [(Form, &[u8]); 11] = [
        (Form::Evidence, &open_enclave),
        (Form::Evidence, QUOTE),
        (Form::Evidence, &hex.concat().into_bytes()),
        (Form::Collateral, &der.concat()),
        (Form::Collateral, &pem.unwrap().into_bytes()),
        (Form::Collateral, &FIXED.table),
        (Form::Table, &FIXED.table),
        (Form::Policy, &FIXED.policy[..FIXED.policy.len() - 96]),
        (Form::Claims, &claims),
        (Form::Extensions, &ARCS.map(value).concat()),
        (Form::Settings, EXPECTED),
    ];
    (seeds.map(|(form, bytes)| [&[choice(&FORMS, form)], bytes].concat())).into()
}
