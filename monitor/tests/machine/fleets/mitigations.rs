//! A root keeps the mitigations under which it was made, wherever it goes, and quotes show them.

use super::*;
use crate::migration::key_service::quote_of;
use nestedsgx_attest_core::quote::Quote;

const MITIGATED: Option<u64> = Some(0b1010);

fn under(chip: u8, vector: Option<u64>) -> Host {
    Host::new(chip).with(|it| it.settings.mitigations = vector)
}

fn quoted(rig: &Rig) -> u64 {
    let quote = quote_of(rig, rig.load(&Image::new()));
    Quote::parse(&quote).unwrap().root_mitigations()
}

/// A machine that has rotated twice without mitigations, and then booted with them.
fn updated(chip: u8, member: &Rig) -> Rig {
    let before = under(chip, None).boot();
    fetch(&before, member, join::REPLACE).unwrap();
    before.change(ROTATE, &[]).unwrap();
    let record = before.fleet_call(ROTATE, &[]).unwrap();
    let after = under(chip, MITIGATED).launch();
    after.fleet_call(LOAD, &record).unwrap();
    after
}

/// A machine that has rotated under mitigations, in the fleet of one without.
fn rotated(chip: u8, member: &Rig) -> Rig {
    let rig = under(chip, MITIGATED).boot();
    fetch(&rig, member, join::REPLACE).unwrap();
    rig.change(ROTATE, &[]).unwrap();
    rig
}

#[test]
fn no_root_goes_to_a_launch_that_lacks_one_of_its_mitigations() {
    let source = under(1, MITIGATED).boot();
    for fewer in [None, Some(0b0010), Some(0b0110)] {
        let refusal = connect(&source, &under(2, fewer).boot()).err();
        assert_eq!(refusal, Some(PEER_CPUSVN));
    }
    for enough in [0b1010, 0b1110] {
        let member = under(2, Some(enough)).boot();
        fetch(&member, &source, join::REPLACE).unwrap();
        assert_eq!(Some(quoted(&member)), MITIGATED);
    }
}

#[test]
fn a_root_under_mitigations_does_not_leave_behind_a_later_root_without() {
    let lacking = under(1, None).boot();
    let (holder, source) = (updated(2, &lacking), rotated(3, &lacking));
    fetch(&holder, &source, join::NEVER).unwrap();
    assert_eq!(current(&holder), current(&source));
    assert_eq!(connect(&holder, &lacking).err(), Some(PEER_CPUSVN));
}

#[test]
fn a_peer_without_a_mitigation_does_not_displace_a_root_that_has_it() {
    let lacking = under(1, None).boot();
    let member = rotated(2, &lacking);
    let before = current(&member);
    for _ in 0..2 {
        lacking.change(ROTATE, &[]).unwrap();
    }
    fetch(&member, &lacking, join::NEVER).unwrap();
    assert_eq!(current(&member), before);
}

#[test]
fn a_quote_shows_the_roots_mitigations_and_not_the_launchs() {
    let rig = updated(2, &under(1, None).boot());
    assert!(rig.status().unwrap().is_behind_platform());
    assert_eq!(quoted(&rig), 0);
    rig.change(ROTATE, &[]).unwrap();
    assert!(!rig.status().unwrap().is_behind_platform());
    assert_eq!(Some(quoted(&rig)), MITIGATED);
}

#[test]
fn a_peer_cannot_claim_mitigations_that_its_report_lacks() {
    let rig = under(1, MITIGATED).boot();
    let side = Side::open(&rig, role::DESTINATION).unwrap();
    let forger = crate::rig::forger::Forger::meet(&side, |_| ()).unwrap();
    let key = forger.derive(b"sealkeys", 0).secret();
    let send = |mitigations| {
        let mut info = RootInfo {
            generation: 2,
            mitigations,
            ..current(&rig)
        };
        info.cpusvn[12] ^= 1;
        let root = [info.as_bytes(), &[9; 32]].concat();
        let message = crate::rig::chip::mitigated_message(&key, &root);
        side.take_roots(&message, join::NEVER).map(drop)
    };
    assert_eq!([send(0b1010), send(0b1011)], [Ok(()), Err(PEER_CPUSVN)]);
}
