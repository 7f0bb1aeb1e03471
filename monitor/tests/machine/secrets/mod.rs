//! What becomes of a secret once it has served, and what a comparison gives away.

mod heap;
mod stepping;

use crate::rig::forger::Forger;
use crate::rig::moving::*;
use crate::rig::*;
use heap::Heap;
use std::hint::black_box;
use stepping::instructions;

// The test keeps its own copies of secrets on its stack.

#[test]
fn the_secrets_of_a_session_and_of_an_enclave_are_wiped_when_they_end() {
    let (image, heap) = (Image::new(), Heap::watch());
    let rig = Host::new(1).boot();
    let side = Side::open(&rig, role::SOURCE).unwrap();
    let forger = Forger::meet(&side, |_| ()).unwrap();
    let ids = [(); 2].map(|()| rig.load(&image));
    for id in ids {
        side.offer(id).unwrap();
    }
    let secrets = [forger, forger.of_enclave(0), forger.of_enclave(1)].map(|it| it.secret());
    let held = || secrets.map(|secret| heap.holds(&secret));
    assert_eq!(held(), [true; 3]);
    assert_eq!(rig.destroy(ids[0]), OK);
    assert_eq!(side.status(step::CLOSE, &()), OK);
    assert_eq!(held(), [false; 3]);
}

#[test]
fn a_root_leaves_no_copy_when_it_is_sent_or_turned_down_or_dropped() {
    let (member, rig) = (Host::new(1).boot(), Host::new(2).boot());
    let source = Side::open(&member, role::SOURCE).unwrap();
    let forger = Forger::meet(&source, |_| ()).unwrap();
    let heap = Heap::watch();
    let mut roots = [0; 176];
    roots.copy_from_slice(&source.give_roots().unwrap());
    forger.open_keys(&mut roots);
    let secret: [u8; 32] = *roots.last_chunk().unwrap();
    assert!(!heap.holds(&secret));

    let destination = Side::open(&rig, role::DESTINATION).unwrap();
    Forger::meet(&destination, |_| ())
        .unwrap()
        .seal_keys(&mut roots);
    let record = destination
        .take_roots(&roots, fleet::join::REPLACE)
        .unwrap();
    assert!(!heap.holds(&secret));
    rig.fleet_call(fleet::call::LOAD, &record).unwrap();
    assert!(heap.holds(&secret));
    rig.change(fleet::call::FOUND, &[]).unwrap();
    assert!(!heap.holds(&secret));
}

#[test]
fn an_inherited_key_leaves_no_copy_when_it_is_turned_down() {
    let rig = Host::new(1).boot();
    let side = Side::open(&rig, role::DESTINATION).unwrap();
    let forger = Forger::meet(&side, |_| ()).unwrap();
    let key = forger.derive(b"sealkeys", 0).secret();
    // A root, and a key that did not come under it.
    let body = [&[0; 24 + 88][..], &[7; 112], &[0xa7; 32]].concat();
    let message = chip::wrapped(b"NSGXFLET", &key, [0; 16], [1, 1], &body);
    let heap = Heap::watch();
    let outcome = side.take_roots(&message, fleet::join::REPLACE);
    assert_eq!(outcome, Err(NOT_AUTHENTIC));
    assert!(!heap.holds(&[0xa7; 32]));
}

/// Whether `refuse` takes as many instructions for a MAC that is wrong in its first byte as for one
/// that is wrong in its last.
fn is_blind<const N: usize>(right: [u8; N], refuse: impl Fn([u8; N])) -> bool {
    let wrong = [0, N - 1].map(|at| {
        let mut mac = right;
        mac[at] ^= 1;
        mac
    });
    // The first call may have more to set up.
    refuse(wrong[0]);
    let [first, last] = wrong.map(|mac| instructions(|| refuse(mac)));
    first == last
}

#[test]
fn a_refusal_takes_the_same_instructions_wherever_the_mac_is_wrong() {
    let moved = Move::of(&Image::new());
    let (rig, page) = (moved.from(), moved.from().evict(moved.old, READ_ONLY, 0));
    let mismatch = sgx(ErrorCode::MacCompareFail);
    assert!(is_blind(page.tag, |tag| {
        assert_eq!(rig.reload(moved.old, PageOp { tag, ..page }), mismatch);
    }));

    let (target, data) = (rig.page(), BASE + DATA);
    assert_eq!(
        rig.call(keys::call::QUOTING_TARGET, [target, 0, 0, 0]).0,
        OK
    );
    let mut cpu = rig.eenter(moved.old).unwrap();
    cpu.write(data, rig.get::<TargetInfo>(target)).unwrap();
    cpu.enclu(enclu::EREPORT, [data; 3]).unwrap();
    let report: nestedsgx_abi::sgx::Report = cpu.read(data).unwrap();
    cpu.eexit();
    assert!(is_blind(report.mac, |mac| {
        let report = rig.argument(&nestedsgx_abi::sgx::Report { mac, ..report });
        assert_eq!(rig.call(keys::call::QUOTE, [0, 0, report, 0]).0, mismatch);
    }));

    let ready = moved.freeze();
    assert!(is_blind(ready, |token| {
        assert_eq!(moved.source.status(step::COMMIT, &token), NOT_AUTHENTIC);
    }));
    assert!(!is_blind(ready, |token| assert!(black_box(token) != ready)));
}

/// The monitor has no way to the log, and `main.rs` defines the one that the firmware has.
#[test]
fn only_the_boot_writes_to_the_log_and_goes_on() {
    let sources = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../svsm/src")).unwrap();
    let mut writers: Vec<_> = (sources.map(|entry| entry.unwrap().path()))
        .filter(|path| {
            let text = std::fs::read_to_string(path).unwrap();
            text.contains("log!(") || text.contains("console::log")
        })
        .map(|path| path.file_name().unwrap().to_owned())
        .collect();
    writers.sort();
    assert_eq!(writers, ["boot.rs", "main.rs"]);
}
