//! Seal keys that follow an enclave. The session around them is tested with migration.

use alloc::vec::Vec;

use nestedsgx_abi::protocol::keys::call;
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::{ErrorCode, KeyRequest, ReportBody, TargetInfo, key_name};
use nestedsgx_amd_sp::{Settings, Tcb};
use zerocopy::FromZeros;

use super::chip::LAUNCH;
use super::vm::{LATER_TCB, Vm, at_tcb, cpusvn, enclave, request};
use crate::keys::{Bequest, SecureProcessor, expand, sheet};
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};

const BUFFER: GuestAddress = GuestAddress(0);
const SESSION_KEY: [u8; 32] = [0x5e; 32];
const BUILD: u16 = 1;
const SIGNER: u16 = 2;

fn boot(chip: u8, tcb: Tcb) -> Vm {
    let settings = Settings {
        chip: [chip; 32],
        ..at_tcb(tcb)
    };
    let mut labelled = cpusvn(tcb, 0);
    labelled.0[12] = chip;
    Vm::launch(settings, &LAUNCH, labelled)
}

/// One without KSS.
fn plain() -> ReportBody {
    let mut plain = enclave();
    (plain.attributes.flags, plain.configsvn, plain.isvsvn) = (0x35, 0, 5);
    plain
}

/// Another build of [`plain`], by the same signer.
fn sibling() -> ReportBody {
    ReportBody {
        mrenclave: [2; 32],
        ..plain()
    }
}

fn written(vm: &Vm, size: u64) -> Vec<u8> {
    vm.memory.lock()[..size as usize].into()
}

fn bequest(from: &Vm, enclave: &ReportBody, earlier: &[[u8; 16]]) -> Result<Vec<u8>, Refusal> {
    let mut bequest = Bequest::new()?;
    from.keys.bequeath(from, enclave, earlier, &mut bequest)?;
    Ok(written(from, bequest.send(from, &SESSION_KEY, BUFFER)?))
}

fn inherit(to: &Vm, bytes: &[u8]) -> Result<(), Refusal> {
    to.write_guest(BUFFER, bytes)?;
    (to.keys).inherit(to, 1, &SESSION_KEY, (BUFFER, bytes.len() as u64))
}

fn migrate(from: &Vm, enclave: &ReportBody, to: &Vm) {
    inherit(to, &bequest(from, enclave, &[]).unwrap()).unwrap();
    to.keys.settle(1, true);
}

fn store(vm: &Vm) -> Vec<u8> {
    let (status, size) = vm.call(call::STORE_KEYRING, 0, 0, 0);
    status.map(|()| written(vm, size)).unwrap()
}

fn load(vm: &Vm, bytes: &[u8]) -> Result<(), Refusal> {
    vm.write_guest(BUFFER, bytes)?;
    vm.call(call::LOAD_KEYRING, 0, bytes.len() as u64, 0).0
}

fn seen_cpusvn(vm: &Vm, enclave: &ReportBody) -> [u8; 16] {
    let target = &TargetInfo::new_zeroed();
    let report = vm.keys.ereport(vm, enclave, target, &[0; 64]).unwrap();
    report.body.cpusvn
}

/// As Intel's SDK seals: with the versions of the day, which it stores beside the data.
struct Blob(KeyRequest, [u8; 16]);

impl Blob {
    fn seal(vm: &Vm, enclave: &ReportBody, keypolicy: u16) -> Self {
        let request = KeyRequest {
            keypolicy,
            isvsvn: enclave.isvsvn,
            configsvn: enclave.configsvn,
            cpusvn: seen_cpusvn(vm, enclave),
            ..request()
        };
        Self(request, vm.key(enclave, &request).unwrap())
    }

    fn opens(&self, vm: &Vm, enclave: &ReportBody) -> bool {
        vm.key(enclave, &self.0) == Ok(self.1)
    }
}

/// As Gramine does: it stores nothing.
fn todays_key(vm: &Vm, enclave: &ReportBody, keypolicy: u16) -> [u8; 16] {
    Blob::seal(vm, enclave, keypolicy).1
}

/// gramineproject/gramine#855 and edgelesssys/ego#166.
#[test]
fn keys_follow_over_a_restart_and_further_hops() {
    let (a, b, c) = (
        boot(1, Tcb::DEFAULT),
        boot(2, Tcb::DEFAULT),
        boot(3, Tcb::DEFAULT),
    );
    let enclave = plain();
    let blobs = [0, 1, 2, 3].map(|policy| Blob::seal(&a, &enclave, policy));
    let has_its_keys = |vm: &Vm| {
        let same_today = |blob: &Blob| todays_key(vm, &enclave, blob.0.keypolicy) == blob.1;
        blobs.iter().all(|b| b.opens(vm, &enclave) && same_today(b))
    };
    assert_ne!(c.key(&enclave, &blobs[2].0).unwrap(), blobs[2].1);

    migrate(&a, &enclave, &b);
    assert!(has_its_keys(&b));
    let restarted = boot(2, Tcb::DEFAULT);
    assert!(!has_its_keys(&restarted));
    load(&restarted, &store(&b)).unwrap();
    assert!(has_its_keys(&restarted));
    migrate(&restarted, &enclave, &c);
    assert!(has_its_keys(&c));
    migrate(&c, &enclave, &a);
    assert!(has_its_keys(&a));
}

#[test]
fn the_destination_gains_what_the_enclave_could_derive_and_nothing_else() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let moved = ReportBody {
        isvsvn: 5,
        configsvn: 2,
        ..enclave()
    };
    migrate(&a, &moved, &b);
    let shared = |enclave: &ReportBody, keyname, keypolicy, isvsvn, configsvn| {
        let request = KeyRequest {
            keyname,
            keypolicy,
            isvsvn,
            configsvn,
            cpusvn: a.cpusvn().0,
            ..request()
        };
        a.key(enclave, &request).unwrap() == b.key(enclave, &request).unwrap()
    };
    for policy in 0..0x40 {
        assert!(shared(&moved, key_name::SEAL, policy, 5, 2), "{policy:#x}");
    }
    let later = enclave();
    for (isvsvn, configsvn) in (0..9).flat_map(|isv| (0..4).map(move |config| (isv, config))) {
        let within = isvsvn <= 5 && configsvn <= 2;
        assert_eq!(
            shared(&later, key_name::SEAL, 0xa, isvsvn, configsvn),
            within
        );
    }
    let strangers: [fn(&mut ReportBody); 7] = [
        |e| e.attributes.flags |= 2,
        |e| e.mrenclave[0] ^= 1,
        |e| e.mrsigner[0] ^= 1,
        |e| e.isvprodid += 1,
        |e| e.configid[0] ^= 1,
        |e| e.isvfamilyid[0] ^= 1,
        |e| e.isvextprodid[0] ^= 1,
    ];
    for (index, change) in strangers.into_iter().enumerate() {
        let mut stranger = moved;
        change(&mut stranger);
        assert!(!shared(&stranger, key_name::SEAL, 0x3b, 5, 2), "{index}");
    }
    for name in [
        key_name::PROVISION,
        key_name::PROVISION_SEAL,
        key_name::EINITTOKEN,
    ] {
        assert!(!shared(&moved, name, SIGNER, 5, 2));
    }
}

/// occlum/occlum#1311.
#[test]
fn a_new_build_opens_the_old_data_and_takes_both_with_it() {
    let (a, b, c) = (
        boot(1, Tcb::DEFAULT),
        boot(2, Tcb::DEFAULT),
        boot(3, Tcb::DEFAULT),
    );
    let old = plain();
    let new = ReportBody {
        mrenclave: [2; 32],
        isvsvn: 6,
        ..old
    };
    let old_data = Blob::seal(&a, &old, SIGNER);
    migrate(&a, &old, &b);
    assert!(old_data.opens(&b, &new));
    let new_data = Blob::seal(&b, &new, SIGNER);
    assert!(!new_data.opens(&a, &new));

    // The old build, moving on, does not take the new one's keys.
    migrate(&b, &old, &c);
    assert!(!new_data.opens(&c, &new));
    migrate(&b, &new, &c);
    assert!(old_data.opens(&c, &new) && new_data.opens(&c, &new));
}

#[test]
fn what_was_sealed_on_the_destination_still_opens() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let sibling = sibling();
    let local = Blob::seal(&b, &plain(), SIGNER);
    let siblings_key = todays_key(&b, &sibling, BUILD);
    migrate(&a, &plain(), &b);
    assert!(local.opens(&b, &plain()));
    assert_eq!(todays_key(&b, &sibling, BUILD), siblings_key);
}

#[test]
fn earlier_cpusvns_go_along_when_named_and_later_ones_cannot_be() {
    let blob = Blob::seal(&boot(1, Tcb::DEFAULT), &plain(), SIGNER);
    let (a, b) = (boot(1, LATER_TCB), boot(2, LATER_TCB));
    migrate(&a, &plain(), &b);
    assert!(!blob.opens(&b, &plain()));
    inherit(&b, &bequest(&a, &plain(), &[blob.0.cpusvn]).unwrap()).unwrap();
    b.keys.settle(1, true);
    assert!(blob.opens(&b, &plain()));
    let refused = bequest(&a, &plain(), &[cpusvn(LATER_TCB, 1).0]);
    assert_eq!(refused, Err(Refusal::Sgx(ErrorCode::InvalidCpuSvn)));
}

#[test]
fn keys_of_a_later_version_are_not_taken_in() {
    let (a, b) = (boot(1, LATER_TCB), boot(2, Tcb::DEFAULT));
    let refused = inherit(&b, &bequest(&a, &plain(), &[]).unwrap());
    assert_eq!(refused, Err(Refusal::Migration(PEER_CPUSVN)));
    b.keys.settle(1, true);
    assert_eq!(seen_cpusvn(&b, &plain()), b.cpusvn().0);
}

#[test]
fn advancing_the_cpusvn_returns_to_local_keys_that_no_old_keyring_can_supply() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let blob = Blob::seal(&a, &plain(), SIGNER);
    migrate(&a, &plain(), &b);
    let advanced = boot(2, LATER_TCB);
    let local = todays_key(&advanced, &plain(), SIGNER);

    load(&advanced, &store(&b)).unwrap();
    assert_eq!(todays_key(&advanced, &plain(), SIGNER), local);
    assert!(blob.opens(&advanced, &plain()));
    let too_new = Err(Refusal::Sgx(ErrorCode::InvalidCpuSvn));
    assert_eq!(load(&b, &store(&advanced)), too_new);

    // Someone who has the old root writes a keyring that speaks for the later version.
    let root = b.keys.root(&b, b.cpusvn()).unwrap();
    let key = expand(&root, &[b"NestedSGX keyring", &b.cpusvn().0]);
    let (old, later) = (b.cpusvn().0, boot(3, LATER_TCB).cpusvn().0);
    let refused = Err(Refusal::Migration(NOT_AUTHENTIC));
    for (cpusvn, arrived_at, expected) in [
        (old, old, Ok(())),
        (old, later, refused),
        (later, old, refused),
        (later, later, refused),
    ] {
        let mut forged = sheet::Sheet::new().unwrap();
        let record = sheet::Record {
            cpusvn,
            arrived_at,
            ..sheet::Record::new_zeroed()
        };
        forged.push(record).unwrap();
        let size = forged.wrap(&b, &key, old, BUFFER).unwrap();
        assert_eq!(load(&advanced, &written(&b, size)), expected);
    }
}

#[test]
fn keys_count_only_from_the_commit() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let blob = Blob::seal(&a, &plain(), SIGNER);
    let (before, empty) = (todays_key(&b, &plain(), SIGNER), store(&b).len());
    inherit(&b, &bequest(&a, &plain(), &[]).unwrap()).unwrap();
    assert!(!blob.opens(&b, &plain()));
    assert_eq!(store(&b).len(), empty);
    b.keys.settle(1, false);
    b.keys.settle(1, true);
    assert!(!blob.opens(&b, &plain()));
    assert_eq!(todays_key(&b, &plain(), SIGNER), before);
}

#[test]
fn an_altered_message_or_keyring_is_refused_and_shows_no_key() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let message = bequest(&a, &plain(), &[]).unwrap();
    migrate(&a, &plain(), &b);
    let stored = store(&b);
    type Take = fn(&Vm, &[u8]) -> Result<(), Refusal>;
    for (bytes, take) in [(&message, inherit as Take), (&stored, load)] {
        for offset in (0..64).chain([64, 200, bytes.len() - 1]) {
            let mut altered = bytes.clone();
            altered[offset] ^= 1;
            assert!(take(&b, &altered).is_err(), "byte {offset}");
        }
        for size in [0, 63, 64, bytes.len() - 144] {
            assert!(take(&b, &bytes[..size]).is_err(), "{size} bytes");
        }
        let ring = b.keys.keyring.read();
        let record = zerocopy::IntoBytes::as_bytes(&ring.as_ref().unwrap().records()[0]);
        assert!(!bytes.windows(32).any(|window| window == &record[76..108]));
    }
    assert_eq!(load(&a, &stored), Err(Refusal::Migration(NOT_AUTHENTIC)));
    assert_eq!(
        b.call(call::LOAD_KEYRING, 0, u64::MAX, 0).0,
        Err(Refusal::InvalidParameter)
    );
}

#[test]
fn going_back_and_forth_does_not_fill_the_keyring_and_a_full_one_loses_nothing() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let round_trip = || {
        migrate(&a, &plain(), &b);
        migrate(&b, &plain(), &a);
        load(&b, &store(&b)).unwrap();
        store(&b).len()
    };
    round_trip();
    assert_eq!(round_trip(), round_trip());

    let blob = Blob::seal(&a, &plain(), SIGNER);
    let refusal = (0..20).find_map(|signer| {
        let large = ReportBody {
            mrsigner: [signer; 32],
            ..enclave()
        };
        let refusal = inherit(&b, &bequest(&a, &large, &[]).unwrap()).err();
        b.keys.settle(1, true);
        refusal
    });
    assert_eq!(refusal, Some(Refusal::NoMemory));
    assert!(blob.opens(&b, &plain()));
}

#[test]
fn a_stored_keyring_that_does_not_fit_beside_what_has_arrived_drops_none_of_it() {
    let a = boot(1, Tcb::DEFAULT);
    let signed_by = |signer| ReportBody {
        mrsigner: [signer; 32],
        ..enclave()
    };
    let filled_from = |first: u8| {
        let b = boot(2, Tcb::DEFAULT);
        for signer in first.. {
            if inherit(&b, &bequest(&a, &signed_by(signer), &[]).unwrap()).is_err() {
                break;
            }
            b.keys.settle(1, true);
        }
        b
    };
    let (stored, b) = (store(&filled_from(0)), filled_from(100));
    assert_eq!(load(&b, &stored), Err(Refusal::NoMemory));
    assert!(Blob::seal(&a, &signed_by(100), SIGNER).opens(&b, &signed_by(100)));
}

#[test]
fn a_siblings_own_key_outlasts_the_return_of_its_machines_earlier_cpusvn() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let sibling = sibling();
    let blob = Blob::seal(&a, &sibling, BUILD);
    migrate(&a, &plain(), &b);
    let (a, stored, b) = (boot(1, LATER_TCB), store(&b), boot(2, LATER_TCB));
    load(&b, &stored).unwrap();
    migrate(&b, &plain(), &a);
    assert!(blob.opens(&a, &sibling));
}

#[test]
fn a_keyring_changes_no_key_under_the_machines_own_label() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    migrate(&a, &plain(), &b);
    let settings = Settings {
        chip: [2; 32],
        ..at_tcb(Tcb::DEFAULT)
    };
    let relabelled = Vm::launch(settings, &LAUNCH, a.cpusvn());
    let sibling = sibling();
    let blob = Blob::seal(&relabelled, &sibling, BUILD);
    load(&relabelled, &store(&b)).unwrap();
    assert!(blob.opens(&relabelled, &sibling));
}

/// If this fails, the keyrings that users have stored no longer open.
#[test]
fn a_stored_keyring_of_version_1_opens() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    load(&b, include_bytes!("keyring-v1.bin")).unwrap();
    for policy in [BUILD, SIGNER] {
        assert_eq!(
            todays_key(&b, &plain(), policy),
            todays_key(&a, &plain(), policy)
        );
    }
}

#[test]
fn a_bequest_with_no_room_for_an_inherited_key_is_refused() {
    let (a, b) = (boot(1, Tcb::DEFAULT), boot(2, Tcb::DEFAULT));
    let newer = ReportBody {
        isvsvn: 7,
        ..plain()
    };
    migrate(&a, &newer, &b);
    let mut full = Bequest::new().unwrap();
    let mut add = |enclave: &ReportBody| b.keys.bequeath(&b, enclave, &[], &mut full);
    add(&newer).unwrap();
    let signed_by = |signer| ReportBody {
        mrsigner: [signer; 32],
        ..enclave()
    };
    assert!((0..20).any(|signer| add(&signed_by(signer)).is_err()));
    // Each record replaces itself, so this needs no room.
    assert_eq!(add(&newer), Ok(()));
    // Versions 0 to 5 come as two subtrees, which 0 to 7 does not replace.
    migrate(&a, &plain(), &b);
    assert_eq!(add(&newer), Err(Refusal::NoMemory));
}
