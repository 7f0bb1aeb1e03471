//! What format version 1 stored opens with the keys that it had. The files and the digests were made by
//! the monitor of commit 21e5c3b, on the chips and with the requests here.

use alloc::{format, string::String, vec::Vec};

use nestedsgx_abi::protocol::fleet::refusal::{
    CHANGES_KEYS, ENCLAVES_RUN, NAME_TAKEN, NEEDS_ROTATION,
};
use nestedsgx_abi::protocol::fleet::{call, join};
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::{KeyRequest, ReportBody, TargetInfo};
use nestedsgx_amd_sp::{Settings, Tcb};
use sha2::{Digest, Sha256};
use zerocopy::FromZeros;

use super::vm::{LATER_TCB, Vm, at_tcb, cpusvn, enclave, request};
use crate::keys::{CpuSvn, Incoming, expand};
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};
use nestedsgx_monitor_rig::chip::{LAUNCH, wrapped};

/// Chip 2's, after [`plain`] had come from chip 1.
const KEYRING: &[u8] = include_bytes!("keyring-v1.bin");
/// Chip 2's, after [`plain`] had come with its keys for zeros, the CPUSVN was advanced, and [`with_kss`]
/// had come from chip 3.
pub(super) const ADVANCED: &[u8] = include_bytes!("keyring-advanced-v1.bin");
/// The keys of [`plain`] that chip 2 sent on, under [`SESSION_KEY`].
const ESCROW: &[u8] = include_bytes!("escrow-v1.bin");
pub(super) const SESSION_KEY: [u8; 32] = [0x5e; 32];

pub(super) fn blank(chip: u8, tcb: Tcb) -> Vm {
    Vm::blank(
        Settings {
            chip: [chip; 32],
            ..at_tcb(tcb)
        },
        &LAUNCH,
    )
}

/// A machine of version 1 whose label was its chip's number.
pub(super) fn upgraded(chip: u8, tcb: Tcb) -> Vm {
    let vm = blank(chip, tcb);
    vm.change(call::FOUND, &labelled(tcb, chip).0).unwrap();
    vm
}

pub(super) fn new(chip: u8) -> Vm {
    let vm = blank(chip, Tcb::DEFAULT);
    vm.change(call::FOUND, &[]).unwrap();
    vm
}

/// An enclave without KSS.
pub(super) fn plain() -> ReportBody {
    let mut plain = enclave();
    (plain.attributes.flags, plain.configsvn, plain.isvsvn) = (0x35, 0, 5);
    plain
}

pub(super) fn seen_cpusvn(vm: &Vm, enclave: &ReportBody) -> [u8; 16] {
    let report = vm
        .keys
        .ereport(vm, enclave, &TargetInfo::new_zeroed(), &[0; 64]);
    report.unwrap().body.cpusvn
}

pub(super) fn key_for(vm: &Vm, cpusvn: [u8; 16]) -> [u8; 16] {
    vm.key(
        &plain(),
        &KeyRequest {
            cpusvn,
            isvsvn: 5,
            configsvn: 0,
            ..request()
        },
    )
    .unwrap()
}

fn take(vm: &Vm, bytes: &[u8], is_v1: bool) -> Result<(), Refusal> {
    take_as(vm, bytes, is_v1, join::KEEP, true)
}

pub(super) fn take_as(
    vm: &Vm,
    bytes: &[u8],
    is_v1: bool,
    join: u64,
    is_idle: bool,
) -> Result<(), Refusal> {
    vm.write_guest(GuestAddress(0), bytes)?;
    let incoming = Incoming {
        buffer: (GuestAddress(0), bytes.len() as u64),
        key: &SESSION_KEY,
        is_v1,
        limit: crate::keys::KeyVersion {
            cpusvn: cpusvn(LATER_TCB, 0),
            mitigations: 0,
        },
        policy: 0,
        join,
    };
    let (size, _) = vm.keys.take_roots(vm, &incoming, &|| is_idle)?;
    let record = vm.memory.lock()[..size as usize].to_vec();
    vm.fleet_call(call::LOAD, &record).map(drop)
}

pub(super) fn roots_of(vm: &Vm) -> Result<Vec<u8>, Refusal> {
    let size = vm.keys.give_roots(vm, &SESSION_KEY, GuestAddress(0))?;
    Ok(vm.memory.lock()[..size as usize].to_vec())
}

pub(super) fn join(vm: &Vm, member: &Vm) -> Result<(), Refusal> {
    take(vm, &roots_of(member)?, false)
}

/// An inherited key that says only where it is from, and under which root it came.
pub(super) fn entry(number: u32, cpusvn: CpuSvn, arrived_at: CpuSvn) -> Vec<u8> {
    [
        &number.to_le_bytes()[..],
        &[0; 28],
        &cpusvn.0,
        &arrived_at.0,
        &[0; 80],
    ]
    .concat()
}

/// What whoever has the chip's root of `version` can write.
pub(super) fn forged_keyring(vm: &Vm, version: CpuSvn, entries: &[Vec<u8>]) -> Vec<u8> {
    let root = vm.keys.chip.v1_root(vm, version).unwrap();
    let key = expand(&root, &[b"NestedSGX keyring", &version.0]);
    wrapped(
        b"NSGXKEYS",
        &key,
        version.0,
        [0, entries.len() as u32],
        &entries.concat(),
    )
}

/// A digest of what each of many enclaves sees, and of its answer to each of many requests.
fn all_keys(vm: &Vm) -> String {
    let (mut digest, mut enclaves) = (Sha256::new(), Vec::new());
    for base in [plain(), with_kss()] {
        let changes: [fn(&mut ReportBody); 5] = [
            |_| (),
            |it| it.isvsvn += 1,
            |it| it.mrenclave[0] ^= 1,
            |it| it.mrsigner[0] ^= 1,
            |it| it.attributes.flags |= 2,
        ];
        for change in changes {
            enclaves.push(base);
            change(enclaves.last_mut().unwrap());
        }
    }
    let labels =
        (0..6).flat_map(|label| [Tcb::DEFAULT, LATER_TCB].map(|tcb| labelled(tcb, label).0));
    let versions: Vec<_> = labels.chain([[0; 16]]).collect();
    for enclave in &enclaves {
        digest.update(seen_cpusvn(vm, enclave));
        for (&cpusvn, keypolicy) in versions
            .iter()
            .flat_map(|it| [1, 2, 0x3a].map(|policy| (it, policy)))
        {
            for isvsvn in [0, enclave.isvsvn] {
                let configsvn = enclave.configsvn;
                let request = KeyRequest {
                    cpusvn,
                    keypolicy,
                    isvsvn,
                    configsvn,
                    ..request()
                };
                digest.update(format!("{:?}", vm.key(enclave, &request)));
            }
        }
    }
    format!("{:x}", digest.finalize())
}

/// An enclave with KSS.
fn with_kss() -> ReportBody {
    ReportBody {
        mrsigner: [7; 32],
        mrenclave: [8; 32],
        isvsvn: 0,
        configsvn: 0,
        ..enclave()
    }
}

pub(super) fn labelled(tcb: Tcb, label: u8) -> CpuSvn {
    let mut labelled = cpusvn(tcb, 0);
    labelled.0[12] = label;
    labelled
}

#[test]
fn a_machine_keeps_every_key_that_it_had() {
    let vm = upgraded(2, Tcb::DEFAULT);
    assert_eq!(
        all_keys(&vm),
        "ce810e37410100ed83d95d9111478bf71539a36a5a4214452683b94af5e3eb67"
    );
}

#[test]
fn a_keyring_gives_every_key_that_it_gave_and_the_record_then_does() {
    for (keyring, tcb, expected) in [
        (
            KEYRING,
            Tcb::DEFAULT,
            "dce328706ac00ed12699e29d004cbf2745febf3686d686dca489fe5144783263",
        ),
        (
            ADVANCED,
            LATER_TCB,
            "b152d4d343eb5557b25918f1509fed4cefa5617200e8f41ae4308e6d3192cfcc",
        ),
    ] {
        let (vm, rebooted) = (upgraded(2, tcb), blank(2, tcb));
        let record = vm.change(call::IMPORT_KEYRING, keyring).unwrap();
        assert_eq!(vm.fleet_call(call::IMPORT_KEYRING, keyring), Ok(Vec::new()));
        rebooted.fleet_call(call::LOAD, &record).unwrap();
        assert_eq!([all_keys(&vm), all_keys(&rebooted)], [expected; 2]);
    }
}

#[test]
fn the_keys_in_an_escrow_or_a_backup_give_every_key_that_they_gave() {
    let vm = upgraded(4, Tcb::DEFAULT);
    take(&vm, ESCROW, true).unwrap();
    assert_eq!(
        all_keys(&vm),
        "0c406f708ae08c362ae216e9a913bc41a57e81d5cbf721e2f9173d321586f7d7"
    );
}

#[test]
fn a_new_fleet_takes_those_keys_in_and_shares_them() {
    let (origin, vm, member) = (upgraded(1, Tcb::DEFAULT), new(4), new(5));
    let name = labelled(Tcb::DEFAULT, 1).0;
    take(&vm, ESCROW, true).unwrap();
    join(&member, &vm).unwrap();
    for vm in [&vm, &member] {
        assert_eq!(seen_cpusvn(vm, &plain()), name);
        assert_eq!(key_for(vm, name), key_for(&origin, name));
    }
    vm.change(call::ROTATE, &[]).unwrap();
    assert_eq!(
        seen_cpusvn(&vm, &plain()),
        vm.keys.roots().unwrap().0.cpusvn
    );
    assert_eq!(key_for(&vm, name), key_for(&origin, name));
}

#[test]
fn members_get_the_roots_of_each_cpusvn_that_the_machine_had_and_of_zeros() {
    let names = [
        [0; 16],
        labelled(Tcb::DEFAULT, 1).0,
        labelled(LATER_TCB, 1).0,
    ];
    let (vm, member) = (blank(1, LATER_TCB), upgraded(2, LATER_TCB));
    vm.change(call::FOUND, names[1..].as_flattened()).unwrap();
    let own = labelled(LATER_TCB, 2).0;
    let before = key_for(&member, own);
    join(&member, &vm).unwrap();
    assert_eq!(seen_cpusvn(&member, &plain()), names[2]);
    assert_eq!(
        names.map(|name| key_for(&member, name)),
        names.map(|name| key_for(&vm, name))
    );
    assert_eq!(key_for(&member, own), before);
}

#[test]
fn two_machines_that_had_one_cpusvn_cannot_join_unless_it_has_no_label() {
    for (label, expected) in [(1, Err(Refusal::Migration(NAME_TAKEN))), (0, Ok(()))] {
        let [a, b] = [1, 2].map(|chip| blank(chip, Tcb::DEFAULT));
        let name = labelled(Tcb::DEFAULT, label);
        for vm in [&a, &b] {
            vm.change(call::FOUND, &name.0).unwrap();
        }
        let keyring = forged_keyring(&b, name, &[entry(0, name, name)]);
        b.change(call::IMPORT_KEYRING, &keyring).unwrap();
        key_for(&b, name.0);
        assert_eq!(join(&b, &a), expected);
        assert_eq!(key_for(&a, name.0) == key_for(&b, name.0), label == 0);
    }
}

#[test]
fn an_altered_or_foreign_keyring_is_refused() {
    let vm = upgraded(2, Tcb::DEFAULT);
    let import = |vm: &Vm, bytes: &[u8]| vm.fleet_call(call::IMPORT_KEYRING, bytes);
    for offset in (0..65).chain([KEYRING.len() - 1]) {
        let mut altered = KEYRING.to_vec();
        altered[offset] ^= 1;
        assert!(import(&vm, &altered).is_err(), "byte {offset}");
    }
    for size in [0, 63, 64, KEYRING.len() - 144] {
        assert!(import(&vm, &KEYRING[..size]).is_err(), "{size} bytes");
    }
    assert_eq!(
        import(&upgraded(1, Tcb::DEFAULT), KEYRING),
        Err(Refusal::Migration(NOT_AUTHENTIC))
    );
}

#[test]
fn a_keyring_speaks_for_no_later_version_and_for_no_root_that_has_a_floor() {
    let vm = blank(2, LATER_TCB);
    vm.change(call::FOUND, &[]).unwrap();
    let (old, later) = (labelled(Tcb::DEFAULT, 2), labelled(LATER_TCB, 2));
    let root = CpuSvn(vm.keys.roots().unwrap().0.cpusvn);
    for (version, cpusvn, arrived_at, expected) in [
        (old, old, later, Err(NOT_AUTHENTIC)),
        (old, later, old, Err(PEER_CPUSVN)),
        (later, old, root, Err(NAME_TAKEN)),
        (old, old, old, Ok(())),
    ] {
        let keyring = forged_keyring(&vm, version, &[entry(0, cpusvn, arrived_at)]);
        let outcome = vm.change(call::IMPORT_KEYRING, &keyring).map(drop);
        assert_eq!(outcome, expected.map_err(Refusal::Migration));
    }
    let behind = blank(2, LATER_TCB);
    behind.change(call::FOUND, &old.0).unwrap();
    assert_eq!(
        behind.change(call::IMPORT_KEYRING, ADVANCED),
        Err(Refusal::Migration(NEEDS_ROTATION))
    );
}

#[test]
fn an_inherited_key_never_stands_for_a_root_that_has_a_floor() {
    let vm = new(2);
    let (root, old) = (vm.keys.roots().unwrap().0.cpusvn, labelled(Tcb::DEFAULT, 2));
    let before = key_for(&vm, root);
    // The true keyring's entries, as if they had come from the new root.
    let secret = vm.keys.chip.v1_root(&vm, old).unwrap();
    let mut body = KEYRING[64..].to_vec();
    let cipher: aes_gcm::Aes256Gcm =
        aes_gcm::KeyInit::new((&*expand::<32>(&secret, &[b"NestedSGX keyring", &old.0])).into());
    let (nonce, tag) = (KEYRING[48..60].into(), KEYRING[..16].into());
    aes_gcm::AeadInPlace::decrypt_in_place_detached(
        &cipher,
        nonce,
        &KEYRING[16..64],
        &mut body,
        tag,
    )
    .unwrap();
    let entries: Vec<_> = body
        .chunks(144)
        .map(|it| [&it[..32], &root, &it[48..]].concat())
        .collect();
    vm.change(call::IMPORT_KEYRING, &forged_keyring(&vm, old, &entries))
        .unwrap();
    assert_eq!(
        (seen_cpusvn(&vm, &plain()), key_for(&vm, root)),
        (root, before)
    );
}

#[test]
fn inherited_keys_arrive_whole_or_not_at_all() {
    let (vm, name) = (upgraded(2, Tcb::DEFAULT), labelled(Tcb::DEFAULT, 2));
    let import = |numbers: core::ops::Range<u32>| {
        let entries: Vec<_> = numbers.map(|number| entry(number, name, name)).collect();
        vm.change(call::IMPORT_KEYRING, &forged_keyring(&vm, name, &entries))
            .map(|record| record.len())
    };
    let size = import(0..908).unwrap();
    assert_eq!(import(908..910), Err(Refusal::NoMemory));
    assert_eq!(import(0..910), Err(Refusal::Migration(NOT_AUTHENTIC)));
    assert_eq!(import(909..910), Ok(size + 144));
}

#[test]
fn a_list_of_cpusvns_must_be_whole_and_short_and_end_with_the_latest() {
    let vm = blank(1, LATER_TCB);
    for size in [1, 17, 33 * 16] {
        assert_eq!(
            vm.fleet_call(call::FOUND, &[0; 33 * 16][..size]),
            Err(Refusal::InvalidParameter)
        );
    }
    let names = [LATER_TCB, Tcb::DEFAULT].map(|tcb| labelled(tcb, 1).0);
    let record = vm.change(call::FOUND, names.as_flattened());
    assert_eq!(record, Err(Refusal::InvalidParameter));
}

#[test]
fn keys_that_displace_an_enclaves_own_come_only_when_asked_for_and_with_no_enclave_running() {
    let message = |entry: Vec<u8>| wrapped(b"NSGXKEYS", &SESSION_KEY, [0; 16], [0, 1], &entry);
    let (vm, zeros) = (upgraded(4, Tcb::DEFAULT), CpuSvn::default());
    let own = message(entry(0, labelled(Tcb::DEFAULT, 4), zeros));
    for keys in [ESCROW, &own, &message(entry(0, zeros, zeros))] {
        assert_eq!(
            take_as(&vm, keys, true, join::NEVER, true),
            Err(Refusal::Migration(CHANGES_KEYS))
        );
        assert_eq!(
            take_as(&vm, keys, true, join::KEEP, false),
            Err(Refusal::Migration(ENCLAVES_RUN))
        );
        assert_eq!(take_as(&vm, keys, true, join::KEEP, true), Ok(()));
    }
    // The same requests, with another secret.
    let mut other = entry(0, zeros, zeros);
    other[143] = 1;
    assert_eq!(
        take(&vm, &message(other), true),
        Err(Refusal::Migration(NAME_TAKEN))
    );
}

#[test]
fn a_record_of_an_old_version_plants_no_key_for_a_root_that_is_yet_to_come() {
    let (vm, old) = (blank(2, LATER_TCB), labelled(Tcb::DEFAULT, 2));
    let key = expand(
        &vm.keys.chip.secret(&vm, old, 0).unwrap(),
        &[b"NestedSGX record"],
    );
    for (arrived_at, expected) in [
        (
            labelled(LATER_TCB, 9),
            Err(Refusal::Migration(NOT_AUTHENTIC)),
        ),
        (old, Ok(Vec::new())),
    ] {
        let body = [&[0; 24][..], &old.0, &[0; 72], &entry(0, old, arrived_at)].concat();
        assert_eq!(
            vm.fleet_call(
                call::LOAD,
                &wrapped(b"NSGXFLET", &key, old.0, [1, 1], &body)
            ),
            expected
        );
    }
}
