//! When a session's seal keys may move, and when they take effect.

use super::*;
use nestedsgx_abi::protocol::keys::{EarlierVersions, KEYRING_BYTES};

pub fn seal_key(rig: &Rig, id: u64) -> u128 {
    let request = KeyRequest {
        keyname: key_name::SEAL,
        keypolicy: KeyPolicy::MRSIGNER.bits(),
        ..KeyRequest::new_zeroed()
    };
    let (input, output) = (BASE + DATA, BASE + DATA + 0x400);
    let mut cpu = rig.eenter(id).unwrap();
    cpu.write(input, request).unwrap();
    assert_eq!(cpu.enclu(enclu::EGETKEY, [input, output, 0]).unwrap(), 0);
    let key = cpu.read(output).unwrap();
    cpu.eexit();
    key
}

pub fn bequeath(side: &Side, count: u64) -> Result<Vec<u8>, u32> {
    let earlier = EarlierVersions {
        count,
        ..EarlierVersions::default()
    };
    let output = side.rig.pages(KEYRING_BYTES as u64 / PAGE_SIZE);
    let arguments = [side.session, side.rig.argument(&earlier), output, 0];
    match side.rig.call(step::BEQUEATH, arguments) {
        (OK, size) => Ok((output..output + size).map(|at| side.rig.get(at)).collect()),
        (status, _) => Err(status),
    }
}

pub fn inherit(side: &Side, keys: &[u8]) -> u32 {
    let arguments = [side.session, side.rig.argument(keys), keys.len() as u64, 0];
    side.rig.call(step::INHERIT, arguments).0
}

#[test]
pub fn seal_keys_take_effect_at_the_start_and_serve_a_new_instance_too() {
    let image = Image::new();
    let moved = Move::of(&image);
    let (key, resident) = (seal_key(moved.from(), moved.old), moved.to().load(&image));
    let keys = bequeath(&moved.source, 0).unwrap();
    assert_eq!(inherit(&moved.destination, &keys), OK);
    assert_eq!(inherit(&moved.destination, &keys), OK);
    assert_ne!(seal_key(moved.to(), resident), key);

    moved.hand_over();
    moved.complete();
    assert_eq!(seal_key(moved.to(), moved.new), key);
    assert_eq!(inherit(&moved.destination, &keys), WRONG_STATE);
    assert_eq!(moved.destination.status(step::CLOSE, &()), OK);
    assert_eq!(seal_key(moved.to(), moved.to().load(&image)), key);
}

#[test]
pub fn seal_keys_go_only_to_the_verified_peer_of_their_session() {
    let moved = Move::of(&Image::new());
    let unverified = Side::open(moved.from(), role::SOURCE).unwrap();
    assert_eq!(bequeath(&unverified, 0), Err(WRONG_STATE));
    assert_eq!(bequeath(&moved.destination, 0), Err(WRONG_STATE));
    assert_eq!(bequeath(&moved.source, 8), Err(status::INVALID_PARAMETER));

    let keys = bequeath(&moved.source, 0).unwrap();
    assert_eq!(inherit(&moved.source, &keys), WRONG_STATE);
    let (_, other) = connect(moved.from(), moved.to()).unwrap();
    assert_eq!(inherit(&other, &keys), NOT_AUTHENTIC);
}

#[test]
fn machines_whose_cpusvns_differ_in_more_than_the_label_both_refuse() {
    let host = |chip, byte: usize| Host::new(chip).with(|host| host.cpusvn.0[byte] = 1).boot();
    let (labelled, higher) = (host(1, 12), host(2, 7));
    assert!(connect(&labelled, &host(3, 15)).is_ok());
    for (from, to) in [(&labelled, &higher), (&higher, &labelled)] {
        let source = Side::open(from, role::SOURCE).unwrap();
        let destination = Side::open(to, role::DESTINATION).unwrap();
        let ours = source.evidence(&destination.hello).unwrap();
        let theirs = destination.evidence(&source.hello).unwrap();
        assert_eq!(source.verify(&theirs), PEER_CPUSVN);
        assert_eq!(destination.verify(&ours), PEER_CPUSVN);
        assert_eq!(bequeath(&source, 0), Err(WRONG_STATE));
    }
}

#[test]
fn a_peer_whose_platform_is_below_the_cpusvn_that_it_claims_is_refused() {
    let claiming = |chip| Host::new(chip).with(|host| host.cpusvn.0[6] = 25);
    let updated = |chip| {
        claiming(chip)
            .with(|host| (host.settings.tcb.snp, host.settings.committed_tcb.snp) = (25, 25))
    };
    let from = updated(1).boot();
    assert_eq!(connect(&from, &claiming(2).boot()).err(), Some(PEER_CPUSVN));
    assert!(connect(&from, &updated(2).boot()).is_ok());
}
