use super::*;
use crate::rig::chip::signed;
use nestedsgx_attest_core::cert_table::{self, CertTable};
use nestedsgx_attest_core::policy::SignedFirmware;
use nestedsgx_attest_core::verify::Certificate;

/// A change to a host, and the refusal that it earns.
type Case = (fn(&mut Host), u32);

fn refusal(from: &Rig, to: &Rig) -> u32 {
    connect(from, to).err().unwrap_or(OK)
}

#[test]
fn each_side_refuses_a_peer_that_the_policy_does_not_name() {
    let cases: [Case; 7] = [
        (|host| host.launch.measurement[0] ^= 1, PEER_FIRMWARE),
        (
            |host| host.settings = signed(&host.launch, 9, 1, 1, 0),
            PEER_FIRMWARE,
        ),
        (|host| host.settings.committed_tcb.snp -= 1, PEER_TCB),
        (|host| host.launch.policy |= 1 << 19, PEER_DEBUG),
        (|host| host.launch.policy |= 1 << 18, PEER_DEBUG),
        (|host| host.owner = 2, PEER_OWNER),
        (|host| host.permissions = Permissions::BACKUP, NOT_PERMITTED),
    ];
    let good = Host::new(1).boot();
    for (case, (change, expected)) in cases.into_iter().enumerate() {
        let bad = Host::new(2).with(change).boot();
        assert_eq!(
            [refusal(&good, &bad), refusal(&bad, &good)],
            [expected; 2],
            "case {case}"
        );
    }
}

#[test]
fn the_policy_in_force_decides() {
    let other = Host::new(2).boot();
    let evidence = Side::open(&other, role::DESTINATION).unwrap();
    let evidence = evidence
        .evidence(&Hello {
            role: role::SOURCE,
            ..evidence.hello
        })
        .unwrap();
    let table = CertTable::parse(&evidence[AttestationReport::SIZE..]).unwrap();
    let vcek = Certificate::from_der(table.get(&cert_table::VCEK).unwrap()).unwrap();
    let milan = Rule::Platform(Platform {
        product: Product::Milan,
        least_tcb: LEAST_TCB,
    });
    let host = || Host::new(1);
    for (host, expected) in [
        (host().with(|host| host.rules[0] = milan), PEER_ROOT),
        (
            host().with(|host| host.rules.push(Rule::Revoked(vcek.key_digest().unwrap()))),
            PEER_REVOKED,
        ),
        (
            host().with(|host| host.rules.push(Rule::KeyService([0; 120]))),
            SHARE_ON_ONE_SIDE,
        ),
        (
            host().with(|host| host.permissions = Permissions::IMPORT),
            NOT_PERMITTED,
        ),
        (host().with(|host| host.number += 1), OLDER_POLICY),
        (host().with(|host| host.number -= 1), OK),
    ] {
        assert_eq!(refusal(&host.boot(), &other), expected);
    }
    assert_eq!(refusal(&Rig::new(), &other), NOT_PERMITTED);
}

#[test]
fn an_enclave_may_move_to_the_next_signed_firmware() {
    let release = |svn: u8, signer: u8, rules: &[Rule]| {
        let host = Host::new(1).with(|host| {
            host.launch.measurement[0] = svn;
            host.settings = signed(&host.launch, signer, 1, 2, svn);
            host.rules.extend(rules);
        });
        host.boot()
    };
    let report = release(1, 9, &[]).vcpu().report(&[0; 64], None).unwrap();
    let rules = [Rule::SignedFirmware(SignedFirmware {
        id_key_digest: report.id_key_digest,
        family_id: [1; 16],
        image_id: [2; 16],
        least_svn: 2.into(),
    })];
    let from = release(2, 9, &rules);
    assert_eq!(refusal(&from, &release(1, 9, &rules)), PEER_FIRMWARE);
    assert_eq!(refusal(&from, &release(3, 8, &rules)), PEER_FIRMWARE);
    let moved = Move::begin(&from, from.load(&Image::new()), &release(3, 9, &rules));
    moved.hand_over();
    moved.complete();
    assert_eq!(
        moved
            .to()
            .eenter(moved.new)
            .unwrap()
            .word(BASE + VAULT)
            .unwrap(),
        SECRET
    );
}

#[test]
fn evidence_must_be_whole_and_of_this_session() {
    let (from, to) = (Host::new(1).boot(), Host::new(2).boot());
    let (earlier_source, earlier) = connect(&from, &to).unwrap();
    let replayed = earlier.evidence(&earlier_source.hello).unwrap();

    let source = Side::open(&from, role::SOURCE).unwrap();
    assert_eq!(source.verify(&replayed), WRONG_STATE);
    let own = source.evidence(&earlier.hello).unwrap();
    assert_eq!(
        [source.verify(&replayed), source.verify(&own)],
        [PEER_SESSION; 2]
    );
    let mut forged = replayed.clone();
    forged[0x50] ^= 1;
    assert_eq!(
        [source.verify(&forged), source.verify(&replayed[..1184])],
        [PEER_EVIDENCE; 2]
    );
    assert_eq!(
        source.offer(from.load(&Image::new())).err(),
        Some(WRONG_STATE)
    );
}

#[test]
fn a_hello_must_fit() {
    let (source, destination) = (Host::new(1).boot(), Host::new(2).boot());
    let good = Side::open(&destination, role::DESTINATION).unwrap().hello;
    let source = Side::open(&source, role::SOURCE).unwrap();
    assert_eq!(
        source.status(step::ATTEST, &Hello { version: 1, ..good }),
        OTHER_VERSION
    );
    assert_eq!(source.status(step::ATTEST, &source.hello), WRONG_STATE);
    assert_eq!(
        source.status(
            step::ATTEST,
            &Hello {
                key: [4; 97],
                ..good
            }
        ),
        NOT_AUTHENTIC
    );
    assert_eq!(source.status(step::ATTEST, &good), OK);
}

#[test]
fn one_stream_does_not_serve_two_destinations() {
    let moved = Move::of(&Image::new());
    let second = Side::open(&Host::new(3).boot(), role::DESTINATION).unwrap();
    assert_eq!(
        moved.source.status(step::ATTEST, &second.hello),
        WRONG_STATE
    );
    second.evidence(&moved.source.hello).unwrap();
    assert_eq!(
        second.verify(&moved.source.evidence(&moved.destination.hello).unwrap()),
        PEER_SESSION
    );

    let (source, destination) = connect(moved.from(), &second.rig).unwrap();
    assert_eq!(
        destination.adopt(&moved.source.offer(moved.old).unwrap()),
        Err(NOT_AUTHENTIC)
    );
    assert_eq!(source.offer(moved.old).err(), Some(MIGRATING));
}

#[test]
fn a_destination_without_the_features_or_the_room_refuses_before_anything_stops() {
    let from = Host::new(1).boot();
    let sparse = Image::with(|image| {
        image.secs.size = 1 << 30;
        image.secs.attributes.xfrm = 0x207;
        image
            .pages
            .extend((1..20).map(|group| (group << 21, PT_REG, vec![])));
    });
    let id = from.load(&sparse);
    let cases: [Case; 3] = [
        (
            |host| host.processor = Processor::new(3, 0xffff, |_| (0, 0)),
            MISSING_FEATURE,
        ),
        (
            |host| {
                host.processor =
                    Processor::new(
                        0x207,
                        0xffff,
                        |bit| if bit == 2 { (576, 256) } else { (2688, 8) },
                    )
            },
            MISSING_FEATURE,
        ),
        (|host| host.table_pages = 32, status::NO_MEMORY),
    ];
    for (change, expected) in cases {
        let (source, destination) = connect(&from, &Host::new(2).with(change).boot()).unwrap();
        assert_eq!(destination.adopt(&source.offer(id).unwrap()), Err(expected));
        assert!(!is_held(&from, id));
        assert_eq!(source.status(step::CLOSE, &()), OK);
    }
}

#[test]
fn a_session_does_not_outlive_the_policy_that_admitted_its_peer() {
    let rig = Host::new(1).boot();
    let buffer = rig.page();
    let (_, size) = rig.call(keys::call::READ_POLICY, [buffer, PAGE_SIZE, 0, 0]);
    let load = || rig.call(keys::call::LOAD_POLICY, [buffer, size, 0, 0]).0;
    let side = Side::open(&rig, role::SOURCE).unwrap();
    assert_eq!(load(), MIGRATING);
    assert_eq!(side.status(step::CLOSE, &()), OK);
    assert_eq!(load(), OK);
}
