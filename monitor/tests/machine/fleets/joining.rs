//! Joining a fleet, and moving within one.

use super::*;
use crate::rig::chip::wrapped;
use crate::rig::forger::Forger;
use tempfile::tempdir;

fn pair() -> (Rig, Rig) {
    let (a, b) = (Host::new(1).boot(), Host::new(2).boot());
    fetch(&b, &a, join::REPLACE).unwrap();
    (a, b)
}

#[test]
fn data_sealed_on_one_member_opens_on_another_that_never_met_it() {
    let (a, b) = pair();
    let names = [current(&a).cpusvn, [0; 16]];
    let keys = names.map(|name| key(&a, name).unwrap());
    drop(a);
    let (host, folder) = (Host::new(3), tempdir().unwrap());
    let store = boot(&host, folder.path()).unwrap();
    assert!(join_fleet(&store, &b, Join::IfUnused, false).unwrap());
    assert!(!join_fleet(&store, &b, Join::IfUnused, false).unwrap());
    let updated = boot(&at_snp(host, 25), folder.path()).unwrap();
    assert_eq!(current(updated.monitor()).cpusvn, names[0]);
    assert_eq!(
        names.map(|name| key(updated.monitor(), name).unwrap()),
        keys
    );
}

#[test]
fn members_move_any_number_of_enclaves_with_no_root_and_no_change_of_key() {
    let (a, b) = pair();
    let (replica, name) = (b.load(&Image::new()), current(&b).cpusvn);
    let before = seal_key(&b, replica, name).unwrap();
    let (source, destination) = connect(&a, &b).unwrap();
    assert_eq!(source.hello.fleet, destination.hello.fleet);
    for _ in 0..14 {
        let id = a.load(&Image::having(AttributeFlags::KSS));
        destination.adopt(&source.offer(id).unwrap()).unwrap();
    }
    let frozen: Frozen = source.step(step::FREEZE, &()).unwrap();
    assert_eq!(destination.status(step::PREPARE, &frozen), OK);
    assert_eq!(
        (current(&b).cpusvn, seal_key(&b, replica, name)),
        (name, Ok(before))
    );
}

#[test]
fn a_used_machine_joins_only_when_told_and_keeps_its_root() {
    let (member, folder) = (Host::new(1).boot(), tempdir().unwrap());
    let store = boot(&Host::new(2), folder.path()).unwrap();
    let (rig, own) = (store.monitor(), current(store.monitor()));
    let replica = rig.load(&Image::new());
    let before = seal_key(rig, replica, own.cpusvn).unwrap();
    let refusal = |join| {
        join_fleet(&store, &member, join, false)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(Join::IfUnused).contains("--allow-key-change"));
    assert!(
        store
            .check_join(&current(&member).fleet, Join::IfUnused)
            .is_err()
    );
    assert!(refusal(Join::ChangingKeys).contains("stop them first"));
    assert_eq!(rig.destroy(replica), OK);
    assert_eq!(fetch(rig, &member, join::REPLACE), Err(LOSES_KEYS));
    assert_eq!(fetch(rig, &member, join::NEVER), Err(CHANGES_KEYS));
    assert_eq!(current(rig), own);

    join_fleet(&store, &member, Join::ChangingKeys, false).unwrap();
    assert_eq!(current(rig), current(&member));
    assert_eq!(key(rig, [0; 16]), key(&member, [0; 16]));
    // The old root reaches the others with the first enclave that might need it.
    fetch(&member, rig, join::NEVER).unwrap();
    assert_eq!(
        [rig, &member].map(|rig| key(rig, own.cpusvn)),
        [Ok(before); 2]
    );
}

#[test]
fn a_check_changes_nothing_and_holds_no_key_back() {
    let (member, folder) = (Host::new(1).boot(), tempdir().unwrap());
    let store = boot(&Host::new(2), folder.path()).unwrap();
    let own = current(store.monitor());
    assert!(join_fleet(&store, &member, Join::IfUnused, true).unwrap());
    assert!(store.is_unused().unwrap());
    assert_eq!(current(store.monitor()), own);
    key(store.monitor(), own.cpusvn).unwrap();
}

#[test]
fn no_key_comes_from_a_root_that_the_guest_may_have_dropped() {
    let (a, b) = (Host::new(1).boot(), Host::new(2).boot());
    let (source, destination) = connect(&a, &b).unwrap();
    let (onward, back) = connect(&b, &a).unwrap();
    let record = destination
        .take_roots(&source.give_roots().unwrap(), join::REPLACE)
        .unwrap();
    assert_eq!(onward.give_roots(), Err(status::UNAVAILABLE));
    close([&onward, &back]);
    let mut cpu = b.eenter(b.load(&Image::new())).unwrap();
    let request = KeyRequest {
        keyname: key_name::SEAL,
        ..KeyRequest::new_zeroed()
    };
    cpu.write(BASE + DATA, request).unwrap();
    let left = cpu
        .enclu(enclu::EGETKEY, [BASE + DATA, BASE + DATA + 0x400, 0])
        .exit();
    assert_eq!(left.cause, cause::INTERRUPT);
    b.fleet_call(LOAD, &record).unwrap();
    assert_eq!(key(&b, [0; 16]), key(&a, [0; 16]));
}

#[test]
fn a_record_that_was_proposed_earlier_drops_no_root_that_is_in_use_by_now() {
    let rig = Host::new(1).launch();
    let other = rig.fleet_call(FOUND, &[0; 16]).unwrap();
    rig.change(FOUND, &[]).unwrap();
    key(&rig, [0; 16]).unwrap();
    assert_eq!(rig.fleet_call(LOAD, &other), Err(LOSES_KEYS));
    // Nor does the guest get such a record to store.
    assert_eq!(rig.fleet_call(FOUND, &[0; 16]), Err(LOSES_KEYS));
}

#[test]
fn a_machine_whose_roots_have_gone_to_another_is_in_use() {
    let (a, _) = pair();
    assert_eq!(
        fetch(&a, &Host::new(3).boot(), join::REPLACE),
        Err(LOSES_KEYS)
    );
}

#[test]
fn members_that_rotate_apart_agree_once_they_have_met() {
    let (a, b) = pair();
    let running = b.load(&Image::new());
    let rotated = [&a, &b].map(|rig| {
        rig.change(ROTATE, &[]).unwrap();
        (current(rig).cpusvn, key(rig, current(rig).cpusvn).unwrap())
    });
    fetch(&a, &b, join::NEVER).unwrap();
    fetch(&b, &a, join::NEVER).unwrap();
    assert_eq!(current(&a), current(&b));
    for (name, expected) in rotated {
        assert_eq!(
            [key(&a, name), seal_key(&b, running, name)],
            [Ok(expected); 2]
        );
    }
}

#[test]
fn an_enclave_does_not_arrive_without_the_roots_that_it_had() {
    let prepare = |source: &Side, destination: &Side| {
        let id = source.rig.load(&Image::new());
        destination.adopt(&source.offer(id).unwrap()).unwrap();
        destination.status(
            step::PREPARE,
            &source.step::<Frozen>(step::FREEZE, &()).unwrap(),
        )
    };
    let (a, b) = pair();
    a.change(ROTATE, &[]).unwrap();
    let (source, destination) = connect(&a, &b).unwrap();
    // Proposed, and never loaded.
    destination
        .take_roots(&source.give_roots().unwrap(), join::NEVER)
        .unwrap();
    assert_eq!(prepare(&source, &destination), OTHER_ROOTS);

    // The destination's guest shows the right record, and then swaps it for an earlier or another one.
    for is_same_fleet in [true, false] {
        let (a, b) = (Host::new(1).boot(), at_snp(Host::new(2), 25).launch());
        let own = b.change(FOUND, &[]).unwrap();
        let (source, destination) = connect(&a, &b).unwrap();
        let earlier = destination
            .take_roots(&source.give_roots().unwrap(), join::REPLACE)
            .unwrap();
        close([&source, &destination]);
        Host::new(1).with(|it| it.number = 6).load_policy(&a);
        Host::new(2).with(|it| it.number = 6).load_policy(&b);
        a.change(ROTATE, &[]).unwrap();
        b.fleet_call(LOAD, &own).unwrap();
        let (source, destination) = connect(&a, &b).unwrap();
        destination.join(&source, join::REPLACE).unwrap();
        b.change(FOUND, &[]).unwrap();
        if is_same_fleet {
            b.fleet_call(LOAD, &earlier).unwrap();
        }
        assert_eq!(prepare(&source, &destination), OTHER_ROOTS);
    }
}

#[test]
fn a_sources_roots_stay_those_that_its_peer_was_judged_by_until_it_freezes() {
    let (a, b) = pair();
    let moved = Move::begin(&a, a.load(&Image::new()), &b);
    assert_eq!(a.change(ROTATE, &[]), Err(MIGRATING));
    b.change(ROTATE, &[]).unwrap();
    moved.freeze();
    a.change(ROTATE, &[]).unwrap();
    assert_eq!(moved.source.give_roots(), Err(WRONG_STATE));
    moved.hand_over();
}

#[test]
fn roots_go_only_to_the_verified_peer_of_their_session() {
    let (a, b) = (Host::new(1).boot(), Host::new(2).boot());
    let (source, destination) = connect(&a, &b).unwrap();
    assert_eq!(
        Side::open(&a, role::SOURCE).unwrap().give_roots(),
        Err(WRONG_STATE)
    );
    assert_eq!(destination.give_roots(), Err(WRONG_STATE));
    let roots = source.give_roots().unwrap();
    assert_eq!(source.take_roots(&roots, join::KEEP), Err(WRONG_STATE));
    let (_, other) = connect(&a, &b).unwrap();
    assert_eq!(other.take_roots(&roots, join::KEEP), Err(NOT_AUTHENTIC));
}

#[test]
fn no_root_goes_to_a_platform_below_it_and_no_stronger_root_hides_under_a_weaker() {
    let (old, new) = (Host::new(1).boot(), at_snp(Host::new(2), 25).boot());
    assert_eq!(
        connect(&at_snp(Host::new(2), 25).boot(), &old).err(),
        Some(PEER_CPUSVN)
    );
    assert_eq!(fetch(&new, &old, join::KEEP), Err(NEEDS_ROTATION));
    // It may have attested to the stronger root.
    let running = new.load(&Image::new());
    assert_eq!(fetch(&new, &old, join::REPLACE), Err(ENCLAVES_RUN));
    assert_eq!(new.destroy(running), OK);
    assert_eq!(fetch(&new, &old, join::REPLACE), Ok(()));
}

#[test]
fn a_peer_cannot_send_more_than_its_report_and_the_policy_bear_out() {
    let rig = at_snp(Host::new(1), 25).launch();
    rig.change(FOUND, &[4, 0, 0, 0, 0, 0, 24, 219, 0, 0, 0, 0, 1, 1, 1, 1])
        .unwrap();
    let own = current(&rig);
    let side = Side::open(&rig, role::DESTINATION).unwrap();
    let key = Forger::meet(&side, |_| ())
        .unwrap()
        .derive(b"sealkeys", 0)
        .secret();
    let send = |counts, body: &[&[u8]]| {
        let message = wrapped(
            b"NSGXFLET",
            &key,
            [0; 16],
            counts,
            &[&[0; 24], &body.concat()[..]].concat(),
        );
        side.take_roots(&message, join::NEVER).map(drop)
    };
    let root = |change: fn(&mut RootInfo)| {
        let mut info = RootInfo {
            generation: 2,
            is_v1: 0,
            ..own
        };
        info.cpusvn[12] = 2;
        change(&mut info);
        [&info.as_bytes()[..56], &[9; 32]].concat()
    };
    let good = root(|_| ());
    assert_eq!(send([1, 0], &[&good]), Ok(()));
    assert_eq!(
        send([1, 0], &[&root(|it| it.cpusvn[6] = 26)]),
        Err(PEER_CPUSVN)
    );
    assert_eq!(send([1, 0], &[&root(|it| it.floor = 6)]), Err(BELOW_FLOOR));
    assert_eq!(
        send([1, 0], &[&root(|it| it.cpusvn[12] = 1)]),
        Err(NAME_TAKEN)
    );
    assert_eq!(
        send([2, 0], &[&good, &root(|it| it.cpusvn[6] = 23)]),
        Err(NAME_TAKEN)
    );
    // An inherited key under a root that is yet to come.
    assert_eq!(send([1, 1], &[&good, &[7; 144]]), Err(NOT_AUTHENTIC));
    for (counts, body) in [
        ([0, 0], Vec::new()),
        ([2, 0], good.clone()),
        ([1, 1], good.clone()),
        ([257, 0], good.repeat(257)),
    ] {
        assert_eq!(send(counts, &[&body]), Err(NOT_AUTHENTIC), "{counts:?}");
    }
}

#[test]
fn a_file_brings_no_floor_above_its_own_policy_and_no_second_first_root() {
    let rig = crate::rig::service::host(1).boot();
    let own = current(&rig);
    let side = Side::open(&rig, role::RECOVER).unwrap();
    let forger = Forger::meet(&side, |hello| hello.policy_number = 4).unwrap();
    let send = |floor, generation, label| {
        let mut info = RootInfo {
            floor,
            generation,
            ..own
        };
        info.cpusvn[12..].fill(label);
        info.is_v1 = (label == 0).into();
        let body = [&[0; 24], &info.as_bytes()[..56], &[9; 32]].concat();
        let key = forger.derive(b"sealkeys", 0).secret();
        side.take_roots(
            &wrapped(b"NSGXFLET", &key, [0; 16], [1, 0], &body),
            join::NEVER,
        )
        .map(drop)
    };
    assert_eq!(send(4, 9, 1), Ok(()));
    assert_eq!(send(5, 9, 1), Err(BELOW_FLOOR));
    // Either would answer for zeros.
    assert_eq!([send(4, 0, 1), send(0, 9, 0)], [Err(CHANGES_KEYS); 2]);
}

#[test]
fn only_a_simulated_machine_admits_a_simulated_peer() {
    let real = Host::new(1).with(|host| host.passes_for_real = true).boot();
    let simulated = Host::new(2).boot();
    assert_eq!(connect(&real, &simulated).err(), Some(PEER_ROOT));
    assert_eq!(connect(&simulated, &real).err(), Some(PEER_ROOT));
}
