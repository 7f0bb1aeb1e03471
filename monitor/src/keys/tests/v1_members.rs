//! The keys of format version 1 on the members of a fleet.

use alloc::vec::Vec;

use nestedsgx_abi::protocol::fleet::refusal::{CHANGES_KEYS, ENCLAVES_RUN};
use nestedsgx_abi::protocol::fleet::{RootInfo, call, join};
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, PEER_CPUSVN};
use nestedsgx_abi::sgx::ErrorCode;
use nestedsgx_amd_sp::Tcb;
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::v1::*;
use super::vm::{LATER_TCB, Vm};
use crate::Refusal;
use crate::keys::CpuSvn;
use nestedsgx_monitor_rig::chip::wrapped;

/// A keyring's word that the builds of [`plain`]'s product seal to `cpusvn`.
fn seals_to(cpusvn: CpuSvn, arrived_at: CpuSvn) -> Vec<u8> {
    let product = Sha256::new_with_prefix(b"maker")
        .chain_update(plain().mrsigner)
        .chain_update(plain().isvprodid.as_bytes())
        .chain_update([0]);
    [&product.finalize(), &entry(0, cpusvn, arrived_at)[32..]].concat()
}

fn import(vm: &Vm, cpusvn: CpuSvn, arrived_at: CpuSvn) {
    let keyring = forged_keyring(vm, arrived_at, &[seals_to(cpusvn, arrived_at)]);
    vm.change(call::IMPORT_KEYRING, &keyring).unwrap();
}

#[test]
fn a_machine_takes_no_root_beyond_its_own_platform() {
    let outcome = join(&new(1), &upgraded(2, LATER_TCB));
    assert_eq!(outcome, Err(ErrorCode::InvalidCpuSvn.into()));
}

#[test]
fn a_new_machine_keeps_its_enrolment_in_a_fleet_of_version_1() {
    let vm = new(1);
    let enrolment = || vm.keys.enrolled(&vm).unwrap().public;
    let before = enrolment();
    join(&vm, &upgraded(2, Tcb::DEFAULT)).unwrap();
    assert_eq!(enrolment(), before);
}

#[test]
fn no_other_fleet_takes_over_a_running_enclave() {
    let vm = new(1);
    let mut info = RootInfo {
        fleet: [9; 16],
        generation: 2,
        ..vm.keys.roots().unwrap().0
    };
    info.cpusvn[12] ^= 1;
    key_for(&vm, [0; 16]);
    let body = [&[0; 24], &info.as_bytes()[..56], &[9; 32]].concat();
    let message = wrapped(b"NSGXFLET", &SESSION_KEY, [0; 16], [1, 0], &body);
    let outcomes = [false, true].map(|is_idle| take_as(&vm, &message, false, join::KEEP, is_idle));
    assert_eq!(outcomes, [Err(Refusal::Migration(ENCLAVES_RUN)), Ok(())]);
}

#[test]
fn a_peer_attaches_no_key_to_a_root_that_it_lacks() {
    let vm = new(1);
    let own = vm.keys.roots().unwrap().0;
    let mut info = own;
    info.cpusvn[12] ^= 1;
    let send = |arrived_at| {
        let key = seals_to(CpuSvn(info.cpusvn), CpuSvn(arrived_at));
        let body = [&[0; 24], &info.as_bytes()[..56], &[9; 32], &key].concat();
        let message = wrapped(b"NSGXFLET", &SESSION_KEY, [0; 16], [1, 1], &body);
        take_as(&vm, &message, false, join::KEEP, true)
    };
    assert_eq!(send(own.cpusvn), Err(Refusal::Migration(NOT_AUTHENTIC)));
    assert_eq!(send(info.cpusvn), Ok(()));
}

#[test]
fn no_record_is_proposed_with_a_key_that_would_keep_it_from_loading() {
    let (vm, old) = (new(1), labelled(Tcb::DEFAULT, 2));
    let keyring = forged_keyring(&vm, old, &[entry(0, labelled(LATER_TCB, 2), old)]);
    let proposal = vm.fleet_call(call::IMPORT_KEYRING, &keyring);
    assert_eq!(proposal, Err(Refusal::Migration(PEER_CPUSVN)));
}

#[test]
fn another_labelled_root_of_version_1_changes_no_running_enclaves_keys() {
    let vm = upgraded(1, Tcb::DEFAULT);
    let before = key_for(&vm, [0; 16]);
    let info = RootInfo {
        cpusvn: labelled(Tcb::DEFAULT, 77).0,
        generation: 0,
        ..vm.keys.roots().unwrap().0
    };
    let body = [&[0; 24], &info.as_bytes()[..56], &[9; 32]].concat();
    let message = wrapped(b"NSGXFLET", &SESSION_KEY, [0; 16], [1, 0], &body);
    assert_eq!(take_as(&vm, &message, false, join::NEVER, false), Ok(()));
    assert_eq!(key_for(&vm, [0; 16]), before);
}

#[test]
fn an_inherited_key_for_zeros_opens_in_a_new_fleet() {
    let vm = blank(2, LATER_TCB);
    vm.change(call::FOUND, &[]).unwrap();
    vm.change(call::IMPORT_KEYRING, ADVANCED).unwrap();
    let origin = upgraded(1, Tcb::DEFAULT);
    assert_eq!(key_for(&vm, [0; 16]), key_for(&origin, [0; 16]));
}

#[test]
fn a_root_stands_in_for_a_brought_cpusvn_unless_that_has_the_machines_own_label() {
    let (vm, own) = (upgraded(4, LATER_TCB), labelled(LATER_TCB, 4));
    let (earlier, zeros) = (labelled(Tcb::DEFAULT, 4), CpuSvn::default());
    let before = key_for(&vm, earlier.0);
    import(&vm, earlier, own);
    import(&vm, zeros, own);
    assert_eq!(key_for(&vm, earlier.0), before);
    assert_eq!(key_for(&vm, zeros.0), key_for(&vm, own.0));
}

#[test]
fn a_key_under_a_root_without_a_label_comes_into_force_and_goes_with_that_root() {
    let (vm, own) = (blank(1, Tcb::DEFAULT), labelled(Tcb::DEFAULT, 0));
    vm.change(call::FOUND, &own.0).unwrap();
    let (brought, member) = (labelled(Tcb::DEFAULT, 3), new(2));
    import(&vm, brought, own);
    assert_eq!(seen_cpusvn(&vm, &plain()), brought.0);
    join(&vm, &member).unwrap();
    assert_eq!(vm.keys.roots(), member.keys.roots());
}

#[test]
fn after_a_rotation_only_an_inherited_key_without_a_label_needs_asking_for() {
    let changes_keys = Err(Refusal::Migration(CHANGES_KEYS));
    for (label, expected) in [(3, Ok(())), (0, changes_keys)] {
        let (vm, member) = (upgraded(1, Tcb::DEFAULT), new(2));
        join(&member, &vm).unwrap();
        let [brought, own] = [label, 1].map(|label| labelled(Tcb::DEFAULT, label));
        import(&vm, brought, own);
        vm.change(call::ROTATE, &[]).unwrap();
        let outcome = take_as(&member, &roots_of(&vm).unwrap(), false, join::NEVER, true);
        assert_eq!(outcome, expected);
    }
}
