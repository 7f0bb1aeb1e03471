//! A machine's record: loading it, and every way in which that can fail.

use super::*;
use crate::rig::chip::signed;
use std::fs;
use tempfile::tempdir;

const NO_KEY: Result<u128, u64> = Err(ErrorCode::InvalidCpuSvn as u64);

fn cause(outcome: anyhow::Result<Store<Rig>>) -> String {
    format!("{:#}", outcome.err().unwrap())
}

#[test]
fn without_a_record_no_enclave_starts_and_no_session_opens() {
    let rig = Host::new(1).launch();
    assert_eq!(rig.ecreate(&Image::new().secs).0, NO_RECORD);
    assert_eq!(Side::open(&rig, role::SOURCE).err(), Some(NO_RECORD));
    assert_eq!(rig.fleet_call(ROTATE, &[]), Err(NO_RECORD));
    let record = rig.fleet_call(FOUND, &[]).unwrap();
    assert_eq!(rig.ecreate(&Image::new().secs).0, NO_RECORD);
    rig.fleet_call(LOAD, &record).unwrap();
    assert_eq!(rig.ecreate(&Image::new().secs).0, OK);
    assert_eq!(rig.fleet_call(INFO + 5, &[]), Err(status::UNSUPPORTED_CALL));
}

#[test]
fn a_root_is_at_the_committed_tcb_and_answers_for_its_own_label_and_for_none() {
    let rig = at_snp(Host::new(1), 25)
        .with(|host| host.settings.tcb.snp = 26)
        .boot();
    let first = current(&rig).cpusvn;
    assert_eq!(first[..12], [4, 0, 0, 0, 0, 0, 25, 219, 0, 0, 0, 0]);
    let changed = |at: usize, value| {
        let mut cpusvn = first;
        cpusvn[at] = value;
        cpusvn
    };
    let mut unlabelled = first;
    unlabelled[12..].fill(0);
    let asked = [first, changed(6, 24), unlabelled, [0; 16]];
    let keys = asked.map(|cpusvn| key(&rig, cpusvn).unwrap());
    assert_eq!(std::collections::HashSet::from(keys).len(), 4);
    assert_eq!(key(&rig, changed(6, 26)), NO_KEY);
    assert_eq!(key(&rig, changed(8, 1)), NO_KEY);
    assert_eq!(key(&rig, changed(12, !first[12])), NO_KEY);
    // Whichever way the new roots' labels sort.
    for _ in 0..4 {
        rig.change(ROTATE, &[]).unwrap();
        assert_eq!(asked.map(|cpusvn| key(&rig, cpusvn).unwrap()), keys);
    }
}

#[test]
fn a_root_answers_for_no_version_beyond_its_own() {
    let record = Host::new(1).launch().change(FOUND, &[]).unwrap();
    let rig = at_snp(Host::new(1), 25).launch();
    rig.fleet_call(LOAD, &record).unwrap();
    let mut asked = current(&rig).cpusvn;
    asked[6] = 25;
    rig.change(ROTATE, &[]).unwrap();
    assert_eq!(key(&rig, asked), NO_KEY);
    asked[12..].fill(0);
    assert_eq!(key(&rig, asked), NO_KEY);
}

#[test]
fn a_rotation_is_new_each_time_and_lies_between_the_last_root_and_the_platform() {
    let record = Host::new(1).launch().change(FOUND, &[]).unwrap();
    let [a, b] = [(); 2].map(|()| at_snp(Host::new(1), 26).launch());
    let at = |snp| [4, 0, 0, 0, 0, 0, snp, 219, 0, 0, 0, 0, 0, 0, 0, 0];
    for rig in [&a, &b] {
        rig.fleet_call(LOAD, &record).unwrap();
        for snp in [23, 27] {
            assert_eq!(
                rig.fleet_call(ROTATE, &at(snp)),
                Err(sgx(ErrorCode::InvalidCpuSvn))
            );
        }
        rig.change(ROTATE, &at(25)).unwrap();
        assert_eq!(current(rig).cpusvn[6], 25);
    }
    assert_ne!(current(&a).cpusvn, current(&b).cpusvn);
}

#[test]
fn a_full_record_is_refused_another_root_and_loses_none() {
    let rig = Host::new(1).boot();
    let first = current(&rig).cpusvn;
    let before = key(&rig, first);
    let rotations = (0..)
        .take_while(|_| rig.change(ROTATE, &[]).is_ok())
        .count();
    assert_eq!(
        (rotations, rig.fleet_call(ROTATE, &[])),
        (255, Err(status::NO_MEMORY))
    );
    assert_eq!(key(&rig, first), before);
}

#[test]
fn an_altered_record_is_refused_and_an_earlier_one_changes_nothing() {
    let rig = Host::new(1).launch();
    let first = rig.change(FOUND, &[]).unwrap();
    for offset in 0..first.len() {
        let mut altered = first.clone();
        altered[offset] ^= 1;
        assert!(rig.fleet_call(LOAD, &altered).is_err(), "byte {offset}");
        assert!(
            rig.fleet_call(LOAD, &first[..offset]).is_err(),
            "{offset} bytes"
        );
    }
    let with = |at: usize, bytes: &[u8]| [&first[..at], bytes, &first[at + bytes.len()..]].concat();
    assert_eq!(rig.fleet_call(LOAD, &with(24, &[4])), Err(OTHER_VERSION));
    assert_eq!(
        rig.fleet_call(LOAD, &with(16, b"ANOTHER \x02")),
        Err(NOT_AUTHENTIC)
    );
    let too_large = [rig.record, fleet::RECORD_BYTES as u64 + 1, 0, 0];
    assert_eq!(rig.call(LOAD, too_large).0, status::INVALID_PARAMETER);

    rig.change(ROTATE, &[]).unwrap();
    let rotated = current(&rig);
    rig.fleet_call(LOAD, &first).unwrap();
    assert_eq!(current(&rig), rotated);
}

#[test]
fn a_foreign_record_is_refused_with_its_cause_and_is_never_replaced() {
    let signed_by = |signer, family, svn| {
        Host::new(1).with(|it| it.settings = signed(&it.launch, signer, family, 1, svn))
    };
    let host = || Host::new(1);
    for (first, then, expected) in [
        (host(), Host::new(2), "another chip"),
        (
            host(),
            host().with(|it| it.owner = 2),
            "belongs to the owner",
        ),
        (
            host(),
            host().with(|it| it.launch.measurement[0] ^= 1),
            "under the firmware 4d4d",
        ),
        (
            host(),
            host().with(|it| it.launch.policy |= 1 << 19),
            "guest policy 0x30000",
        ),
        (host(), signed_by(1, 1, 1), "no ID block"),
        (host(), host().with(|it| it.number -= 1), "later policy"),
        (at_snp(host(), 25), host(), "later TCB or firmware"),
        (
            signed_by(1, 1, 2),
            signed_by(1, 1, 1),
            "later TCB or firmware",
        ),
        (signed_by(1, 1, 1), signed_by(2, 1, 1), "under the ID key"),
        (signed_by(1, 1, 1), signed_by(1, 2, 1), "--family-id 0101"),
    ] {
        let folder = tempdir().unwrap();
        boot(&first, folder.path()).unwrap().close().unwrap();
        let record = || fs::read(folder.path().join("fleet")).unwrap();
        let (before, refused) = (record(), store(then.launch(), folder.path()));
        let text = format!("{:#}", refused.load().unwrap_err());
        assert!(text.contains(expected), "{text}");
        assert_eq!(refused.monitor().ecreate(&Image::new().secs).0, NO_RECORD);
        assert_eq!(record(), before);
        assert!(boot(&first, folder.path()).unwrap().is_unused().unwrap());
    }
}

#[test]
fn a_damaged_or_missing_record_is_refused_and_is_never_made_anew() {
    let (host, folder) = (Host::new(1), tempdir().unwrap());
    let path = folder.path().join("fleet");
    boot(&host, folder.path()).unwrap().rotate(None).unwrap();
    let whole = fs::read(&path).unwrap();
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    for damaged in [
        Vec::new(),
        whole[..300].into(),
        flipped(7),
        flipped(100),
        flipped(400),
    ] {
        fs::write(&path, &damaged).unwrap();
        assert!(cause(boot(&host, folder.path())).contains("damaged: restore it"));
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    fs::write(&path, vec![0; 1 << 20]).unwrap();
    assert!(cause(boot(&host, folder.path())).contains("too large"));
    fs::remove_file(&path).unwrap();
    assert!(cause(boot(&host, folder.path())).contains("is missing: restore it"));
    assert!(!path.exists());
}

#[test]
fn a_machine_counts_as_used_after_a_key_a_crash_or_the_loss_of_its_note() {
    let host = Host::new(1);
    let ends: [fn(&Store<Rig>, &Path); 4] = [
        |store, _| store.close().unwrap(),
        |store, _| {
            key(store.monitor(), [0; 16]).unwrap();
            store.close().unwrap();
        },
        |_, _| (),
        |store, folder| {
            store.close().unwrap();
            fs::remove_file(folder.join("usage")).unwrap();
        },
    ];
    let unused = ends.map(|end| {
        let folder = tempdir().unwrap();
        end(&boot(&host, folder.path()).unwrap(), folder.path());
        boot(&host, folder.path()).unwrap().is_unused().unwrap()
    });
    assert_eq!(unused, [true, false, false, false]);
}

#[test]
fn only_an_unused_machine_follows_the_platform_and_the_policy_by_itself() {
    for is_used in [false, true] {
        let folder = tempdir().unwrap();
        let first = boot(&Host::new(1), folder.path()).unwrap();
        if is_used {
            key(first.monitor(), [0; 16]).unwrap();
        }
        first.close().unwrap();
        let later = at_snp(Host::new(1), 25).with(|host| host.number = 6);
        let root = current(boot(&later, folder.path()).unwrap().monitor());
        assert_eq!(
            (root.cpusvn[6], root.floor),
            if is_used { (24, 5) } else { (25, 6) }
        );
    }
}

#[test]
fn a_second_folder_gets_a_copy_which_outlives_the_usual_one() {
    let (host, member, kept) = (Host::new(1), Host::new(2).boot(), tempdir().unwrap());
    let boot_with_both = |usual: &Path| {
        let rig = host.launch();
        Store::new(rig.clone(), usual, usual, "boot")
            .load()
            .unwrap();
        let store = Store::new(rig, usual, kept.path(), "boot");
        store.load().unwrap();
        store
    };
    let usual = tempdir().unwrap();
    join_fleet(
        &boot_with_both(usual.path()),
        &member,
        Join::IfUnused,
        false,
    )
    .unwrap();
    assert_eq!(
        current(boot(&host, usual.path()).unwrap().monitor()),
        current(&member)
    );
    let empty = tempdir().unwrap();
    let store = boot_with_both(empty.path());
    store.load().unwrap();
    assert_eq!(current(store.monitor()), current(&member));

    // A key was given out before the second folder was named.
    let (late, record) = (tempdir().unwrap(), || {
        fs::read(kept.path().join("fleet")).unwrap()
    });
    let (rig, before) = (host.launch(), record());
    Store::new(rig.clone(), late.path(), late.path(), "boot")
        .load()
        .unwrap();
    key(&rig, [0; 16]).unwrap();
    let store = Store::new(rig, late.path(), kept.path(), "boot");
    for outcome in [store.load(), store.rotate(None)] {
        assert!(
            outcome
                .unwrap_err()
                .to_string()
                .contains("different fleet records")
        );
    }
    assert_eq!(record(), before);
}

#[test]
fn a_folder_of_version_1_becomes_a_used_fleet_of_one_with_the_cpusvn_that_it_had() {
    let (host, folder) = (at_snp(Host::new(1), 26), tempdir().unwrap());
    let path = folder.path().join("cpusvn");
    fs::write(&path, "0400\n").unwrap();
    assert!(cause(boot(&host, folder.path())).contains("32 hex digits"));
    let lines =
        "\u{feff}04000000000018DB0000000001020304\r\n\r\n04000000000019db0000000001020304\r\n";
    fs::write(&path, lines).unwrap();
    let store = boot(&host, folder.path()).unwrap();
    let roots = store.monitor().status().unwrap().roots;
    let names: Vec<_> = roots
        .iter()
        .map(|root| (root.cpusvn[6], root.cpusvn[15], root.floor))
        .collect();
    assert_eq!(names, [(25, 4, 0), (0, 0, 0), (24, 4, 0)]);
    assert!(!store.is_unused().unwrap());
}

#[test]
fn a_machine_that_names_its_past_late_gets_it_and_does_not_join_with_no_label() {
    let (host, folder) = (Host::new(1), tempdir().unwrap());
    boot(&host, folder.path()).unwrap().close().unwrap();
    fs::write(folder.path().join("cpusvn"), "0".repeat(32)).unwrap();
    let store = boot(&host, folder.path()).unwrap();
    assert_eq!(current(store.monitor()).cpusvn, [0; 16]);
    let refusal = join_fleet(&store, &Host::new(2).boot(), Join::ChangingKeys, false);
    assert!(refusal.unwrap_err().to_string().contains("has no label"));
}
