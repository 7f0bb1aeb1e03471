//! What a quote says of the policies under which an enclave's secrets may have left.

use super::*;
use crate::migration::key_service::{quote_of, quote_report, report_of};
use crate::rig::forger::Forger;
use crate::rig::service::{SHARE, host, unlock};
use nestedsgx_attest_core::policy::{Permissions, Rule};
use nestedsgx_attest_core::quote::Quote;

/// Firmware with a flaw, and its successor.
const OLD: [u8; 48] = [1; 48];
const FIXED: [u8; 48] = [2; 48];

/// Policy 1 names both releases, and policy 2 only the later one.
fn under(policy: u64, chip: u8, firmware: [u8; 48]) -> Host {
    Host::new(chip).with(|host| {
        (host.number, host.launch.measurement) = (policy, firmware);
        host.rules[1] = Rule::Measurement(FIXED);
        host.rules
            .extend((policy == 1).then_some(Rule::Measurement(OLD)));
    })
}

/// Of the root and of the enclave. `--min-policy` is held against both.
fn floors_in(quote: &[u8]) -> [u64; 2] {
    let floors = Quote::parse(quote).unwrap().floors();
    [floors.root, floors.enclave].map(Into::into)
}

fn floors(rig: &Rig, id: u64) -> [u64; 2] {
    floors_in(&quote_of(rig, id))
}

fn arrive(from: &Rig, id: u64, to: &Rig) -> u64 {
    let moved = Move::begin(from, id, to);
    moved.hand_over();
    moved.complete();
    close([&moved.source, &moved.destination]);
    moved.new
}

#[test]
fn a_quote_shows_that_its_enclave_arrived_under_an_older_policy() {
    let (old, fixed) = (under(1, 1, OLD).boot(), under(1, 2, FIXED).boot());
    let id = arrive(&old, old.load(&Image::new()), &fixed);
    under(2, 2, FIXED).load_policy(&fixed);
    assert_eq!(floors(&fixed, id), [1, 1]);
    fixed.change(ROTATE, &[]).unwrap();
    assert_eq!(floors(&fixed, id), [2, 1]);
    assert_eq!(floors(&fixed, fixed.load(&Image::new())), [2, 2]);
    let next = under(2, 3, FIXED).boot();
    assert_eq!(floors(&next, arrive(&fixed, id, &next)), [2, 1]);
}

#[test]
fn a_quote_shows_that_its_enclave_was_backed_up_under_an_older_policy() {
    let rig = host(1).boot();
    let (id, source) = (
        rig.load(&Image::new()),
        Side::open(&rig, role::BACKUP).unwrap(),
    );
    let earlier = report_of(&rig, id);
    unlock(&source, SHARE);
    source.offer(id).unwrap();
    assert_eq!(source.status(step::CLOSE, &()), OK);
    host(1)
        .with(|it| (it.number, it.permissions) = (6, Permissions::empty()))
        .load_policy(&rig);
    rig.change(ROTATE, &[]).unwrap();
    assert_eq!(floors(&rig, id), [6, 5]);
    // Nor does a report from before the backup hide it.
    assert_eq!(floors_in(&quote_report(&rig, earlier)), [5, 5]);
}

#[test]
fn what_is_sealed_under_policy_2_does_not_leave_under_policy_1() {
    let strict = under(2, 2, FIXED).launch();
    let record = strict.change(FOUND, &[]).unwrap();
    assert_eq!(floors(&strict, strict.load(&Image::new())), [2, 2]);
    let names = [current(&strict).cpusvn, [0; 16]];

    let (rebooted, old) = (under(1, 2, FIXED).launch(), under(1, 1, OLD).boot());
    assert_eq!(rebooted.fleet_call(LOAD, &record), Err(BELOW_FLOOR));
    // The host withholds the record, and has the machine found a fleet in each way that it can.
    for cpusvns in [&[][..], &names[0]] {
        let rebooted = under(1, 2, FIXED).launch();
        rebooted.change(FOUND, cpusvns).unwrap();
        let old = under(1, 1, OLD).boot();
        fetch(&old, &rebooted, join::REPLACE).unwrap();
        for name in names {
            assert_ne!(key(&old, name), Ok(key(&strict, name).unwrap()));
        }
    }
    assert_eq!(connect(&strict, &old).err(), Some(OLDER_POLICY));
}

#[test]
fn keys_that_arrived_under_policy_1_do_not_seal_under_policy_2() {
    let (old, fixed) = (under(1, 1, OLD).boot(), under(1, 2, FIXED).boot());
    let (source, destination) = connect(&old, &fixed).unwrap();
    let record = destination
        .take_roots(&source.give_roots().unwrap(), join::REPLACE)
        .unwrap();

    let strict = under(2, 2, FIXED).launch();
    strict.fleet_call(LOAD, &record).unwrap();
    let id = strict.load(&Image::new());
    assert_eq!(floors(&strict, id), [1, 2]);
    strict.change(ROTATE, &[]).unwrap();
    assert_eq!(floors(&strict, id), [2, 2]);
    let name = current(&strict).cpusvn;
    assert_ne!(key(&old, name), Ok(seal_key(&strict, id, name).unwrap()));
}

#[test]
fn a_later_root_of_a_lower_floor_does_not_become_current() {
    let (old, fixed) = (under(1, 1, OLD).boot(), under(1, 2, FIXED).boot());
    let other = under(1, 3, FIXED).boot();
    fetch(&fixed, &old, join::REPLACE).unwrap();
    for _ in 0..3 {
        old.change(ROTATE, &[]).unwrap();
    }
    fetch(&other, &old, join::REPLACE).unwrap();
    under(2, 2, FIXED).load_policy(&fixed);
    under(2, 3, FIXED).load_policy(&other);
    fixed.change(ROTATE, &[]).unwrap();
    let rotated = current(&fixed);
    fetch(&fixed, &other, join::NEVER).unwrap();
    assert_eq!(current(&fixed), rotated);
}

#[test]
fn a_peers_word_on_a_floor_is_worth_no_more_than_the_policy_that_admitted_it() {
    for (role, version, expected) in [
        (role::DESTINATION, 2, 5),
        (role::RESTORE, 2, 4),
        (role::RESTORE, 1, 0),
    ] {
        let rig = host(1).boot();
        let source = Side::open(&rig, role::BACKUP).unwrap();
        unlock(&source, SHARE);
        let mut manifest = source.offer(rig.load(&Image::new())).unwrap();
        manifest.identity.reportdata.fill(0);
        let side = Side::open(&rig, role).unwrap();
        let forger = Forger::meet(&side, |hello| {
            hello.policy_number -= u64::from(role == role::RESTORE);
            if version == 1 {
                (hello.version, hello.fleet) = (version, [0; 12]);
            }
        });
        let forger = forger.unwrap();
        let id = side.adopt(&forger.sign(b"manifest", manifest)).unwrap();
        let frozen = Frozen {
            count: 1,
            ..Frozen::new_zeroed()
        };
        assert_eq!(
            side.status(step::PREPARE, &forger.sign(b"frozen  ", frozen)),
            OK
        );
        assert_eq!(
            side.status(step::START, &forger.sign(b"go      ", Token::default())),
            OK
        );
        let empty = Description {
            group: 1,
            ..Description::new_zeroed()
        };
        side.learn(id, &forger.of_enclave(0).sign(b"describe", empty))
            .unwrap();
        close([&source, &side]);

        // It has no page to make a report with, so its next manifest must tell.
        host(1).with(|it| it.number = 9).load_policy(&rig);
        let onward = Side::open(&rig, role::BACKUP).unwrap();
        unlock(&onward, SHARE);
        let history = onward.offer(id).unwrap().identity.reportdata;
        assert_eq!(!u64::read_from_bytes(&history[8..16]).unwrap(), expected);
    }
}
