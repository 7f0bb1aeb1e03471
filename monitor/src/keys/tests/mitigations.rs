//! A launch that lacks a mitigation gets nothing that was made under it.

use alloc::vec::Vec;

use aes_gcm::{AeadInPlace, Aes256Gcm, KeyInit};
use nestedsgx_abi::protocol::fleet::call;
use nestedsgx_abi::protocol::migration::refusal::{NOT_AUTHENTIC, OTHER_VERSION};
use nestedsgx_abi::sgx::{ErrorCode, KeyRequest};
use nestedsgx_amd_sp::Settings;
use nestedsgx_monitor_rig::chip::LAUNCH;
use zerocopy::IntoBytes;

use super::vm::{Vm, enclave, request, settings};
use crate::Refusal;
use crate::keys::{CpuSvn, expand};

const LACKING: Result<(), Refusal> = Err(Refusal::Sgx(ErrorCode::InvalidCpuSvn));
const DAMAGED: Result<(), Refusal> = Err(Refusal::Migration(NOT_AUTHENTIC));

/// `None` is an AMD-SP from before there were mitigation vectors.
fn boot(mitigations: Option<u64>) -> Vm {
    let settings = Settings {
        mitigations,
        ..settings()
    };
    Vm::blank(settings, &LAUNCH)
}

fn load(vm: &Vm, record: &[u8]) -> Result<(), Refusal> {
    vm.fleet_call(call::LOAD, record).map(drop)
}

fn current(vm: &Vm) -> [u8; 16] {
    vm.keys.roots().unwrap().0.cpusvn
}

fn key(vm: &Vm, cpusvn: [u8; 16]) -> [u8; 16] {
    let request = KeyRequest {
        cpusvn,
        ..request()
    };
    vm.key(&enclave(), &request).unwrap()
}

fn enrolment(vm: &Vm) -> Vec<u8> {
    vm.keys.enrolled(vm).unwrap().public.as_bytes().into()
}

#[test]
fn a_launch_that_lacks_a_mitigation_neither_opens_the_record_nor_founds_the_root_again() {
    let first = boot(Some(0b011));
    let record = first.change(call::FOUND, &[]).unwrap();
    for fewer in [None, Some(0), Some(0b001), Some(0b110)] {
        let vm = boot(fewer);
        assert_eq!(load(&vm, &record), LACKING);
        // This also shows that its channel to the AMD-SP still works.
        vm.change(call::FOUND, &[]).unwrap();
        assert_ne!(key(&vm, [0; 16]), key(&first, [0; 16]));
        assert_ne!(enrolment(&vm), enrolment(&first));
    }
    for enough in [0b011, 0b111] {
        let vm = boot(Some(enough));
        load(&vm, &record).unwrap();
        assert_eq!(key(&vm, current(&first)), key(&first, current(&first)));
        assert_eq!(enrolment(&vm), enrolment(&first));
    }
}

#[test]
fn a_record_that_is_altered_in_its_mitigations_does_not_open() {
    let record = boot(Some(0b11)).change(call::FOUND, &[]).unwrap();
    let with = |at: usize, byte| {
        let mut record = record.clone();
        record[at] = byte;
        load(&boot(Some(0b01)), &record)
    };
    assert_eq!(with(64, 0b01), DAMAGED);
    assert_eq!([with(24, 1), with(24, 2)], [DAMAGED, LACKING]);
    assert_eq!(with(24, 4), Err(Refusal::Migration(OTHER_VERSION)));
    assert_eq!(load(&boot(Some(0b11)), &record[..70]), DAMAGED);
}

#[test]
fn a_record_under_fewer_mitigations_cannot_claim_more_for_a_root_or_the_enrolment() {
    let broken = boot(Some(0b01));
    let honest = broken.change(call::FOUND, &[]).unwrap();
    let version = CpuSvn(honest[32..48].try_into().unwrap());
    let secret = broken.keys.chip.secret(&broken, version, 0b01).unwrap();
    let cipher = Aes256Gcm::new((&*expand::<32>(&secret, &[b"NestedSGX record"])).into());
    let claim = |at: usize, vector| {
        let mut record = honest.clone();
        let (head, body) = record.split_at_mut(72);
        let (tag, clear) = head.split_at_mut(16);
        let nonce = clear[32..44].into();
        (cipher.decrypt_in_place_detached(nonce, clear, body, (&*tag).into())).unwrap();
        body[at] = vector;
        tag.copy_from_slice(
            &cipher
                .encrypt_in_place_detached(nonce, clear, body)
                .unwrap(),
        );
        load(&boot(Some(0b11)), &record)
    };
    for at in [24, 32 + 56] {
        assert_eq!([claim(at, 0b01), claim(at, 0b11)], [Ok(()), DAMAGED]);
    }
}

#[test]
fn a_record_of_version_1_opens_under_mitigations_and_a_rotation_binds_it() {
    let (old, vm) = (boot(None), boot(Some(0b10)));
    for vm in [&old, &vm] {
        load(vm, include_bytes!("record-v1.bin")).unwrap();
    }
    let name = current(&old);
    assert_eq!(key(&vm, name), key(&old, name));
    assert_eq!(enrolment(&vm), enrolment(&old));
    assert_eq!(vm.keys.roots().unwrap().0.mitigations, 0);

    let rotated = vm.change(call::ROTATE, &[]).unwrap();
    assert_eq!(vm.keys.roots().unwrap().0.mitigations, 0b10);
    assert_eq!(key(&vm, name), key(&old, name));
    assert_ne!(enrolment(&vm), enrolment(&old));
    assert_eq!(load(&boot(Some(0)), &rotated), LACKING);
}

/// If this fails, data that users have sealed no longer opens.
#[test]
fn a_root_under_mitigations_never_changes_and_its_record_opens() {
    let (first, later) = (boot(Some(0b10)), boot(Some(0b11)));
    first.change(call::FOUND, &[]).unwrap();
    load(&later, include_bytes!("record-v3.bin")).unwrap();
    assert_eq!(key(&later, current(&first)), key(&first, current(&first)));
    assert_eq!(later.keys.roots().unwrap().0.mitigations, 0b10);
}

#[test]
fn a_record_of_version_2_keeps_its_keys_and_its_root_is_never_made_with_a_vector() {
    let (vm, founder) = (boot(Some(0b11)), boot(Some(0b10)));
    load(&vm, include_bytes!("record-v2.bin")).unwrap();
    assert_eq!(vm.keys.roots().unwrap().0.mitigations, 0);
    founder.change(call::FOUND, &[]).unwrap();
    assert_eq!(enrolment(&founder), enrolment(&vm));
    assert_ne!(key(&founder, [0; 16]), key(&vm, [0; 16]));
    let stored = 0x5576cd1ce8f669d4385db6593c6232b3_u128;
    assert_eq!(key(&vm, current(&vm)), stored.to_be_bytes());
}
