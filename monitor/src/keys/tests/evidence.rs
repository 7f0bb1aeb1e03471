//! Quotes and the policy, through the guest's calls.

use alloc::vec::Vec;

use nestedsgx_abi::protocol::fleet::{self, refusal::NO_RECORD};
use nestedsgx_abi::protocol::keys::{call, policy_refusal};
use nestedsgx_abi::sgx::{ErrorCode, Report, TargetInfo};
use nestedsgx_amd_sp::{CertificateTable, Settings, Tcb};
use nestedsgx_attest_core::policy::{self, Draft, Permissions};
use nestedsgx_attest_core::{cert_table, quote::Quote};
use p384::{PublicKey, ecdsa::SigningKey, pkcs8::EncodePublicKey};
use zerocopy::{FromBytes, IntoBytes};

use super::vm::{LATER_TCB, MEMORY_SIZE, Vm, at_tcb, cpusvn, enclave, request, settings};
use crate::keys::local;
use crate::platform::GuestAddress;
use crate::{Platform, Refusal};
use nestedsgx_monitor_rig::chip::LAUNCH;

const INPUT: u64 = 0x4000;

fn report(vm: &Vm) -> Report {
    vm.call(call::QUOTING_TARGET, 0, 0, 0).0.unwrap();
    let (target, _) = TargetInfo::read_from_prefix(&vm.memory.lock()).unwrap();
    vm.keys.ereport(vm, &enclave(), &target, &[6; 64]).unwrap()
}

fn output(vm: &Vm, number: u32) -> Result<Vec<u8>, Refusal> {
    let (status, size) = vm.call(number, 0, 8192, INPUT);
    status.map(|()| vm.memory.lock()[..size as usize].into())
}

fn quote(vm: &Vm, report: &Report) -> Result<Vec<u8>, Refusal> {
    (vm.write_guest(GuestAddress(INPUT), report.as_bytes())).unwrap();
    output(vm, call::QUOTE)
}

/// The digest of the AIK.
fn aik(vm: &Vm) -> [u8; 64] {
    let bytes = quote(vm, &report(vm)).unwrap();
    Quote::parse(&bytes).unwrap().snp_report().report_data
}

/// The owner's `HOST_DATA`, and a policy of theirs.
fn policy(owner: u8, number: u64, permissions: Permissions) -> ([u8; 32], Vec<u8>) {
    let key = SigningKey::from_slice(&[owner; 48]).unwrap();
    let public = PublicKey::from(key.verifying_key()).to_public_key_der();
    let public = public.unwrap().as_bytes().try_into().unwrap();
    let draft = Draft {
        number,
        permissions,
        rules: &[],
    };
    let mut out = [0; policy::MAX_SIZE];
    let bytes = draft.sign(&key, &public, &mut out).unwrap();
    (policy::key_digest(&public), bytes.into())
}

fn load(vm: &Vm, policy: &[u8]) -> Result<(), u64> {
    vm.write_guest(GuestAddress(INPUT), policy).unwrap();
    let (status, cause) = vm.call(call::LOAD_POLICY, INPUT, policy.len() as u64, 0);
    assert!(matches!(status, Ok(()) | Err(Refusal::InvalidRequest)));
    status.or(Err(cause))
}

fn without_certificates(settings: Settings) -> Settings {
    Settings {
        certificates: CertificateTable::Empty,
        ..settings
    }
}

/// With confidential-containers/trustee#456 and coconut-svsm/svsm#69.
#[test]
fn a_quote_binds_the_report_to_vmpl0_whatever_certificates_the_host_has() {
    use CertificateTable::{Empty, Full, Oversized};
    for certificates in [Full, Empty, Oversized] {
        let vm = Vm::on(Settings {
            certificates,
            throttle: 5,
            ..settings()
        });
        let report = report(&vm);
        assert_eq!(quote(&vm, &report), Err(Refusal::Unavailable));
        let bytes = (0..10).find_map(|_| quote(&vm, &report).ok()).unwrap();
        let parsed = Quote::parse(&bytes).unwrap();
        parsed.check_aik_binding().unwrap();
        parsed.check_signature().unwrap();
        assert_eq!(parsed.report_body(), report.body.as_bytes());
        assert_eq!(parsed.snp_report().vmpl, 0);
        let has_root = parsed.certificates().get(&cert_table::ARK).is_some();
        assert_eq!(has_root, certificates == Full);

        let requests = vm.chip.requests();
        assert_eq!(quote(&vm, &report), Ok(bytes));
        assert_eq!(vm.chip.requests(), requests);
    }
}

#[test]
fn a_report_that_no_enclave_of_this_vm_made_for_quoting_is_refused() {
    let vm = Vm::on(settings());
    let refused = Err(Refusal::Sgx(ErrorCode::MacCompareFail));
    let (genuine, requests) = (report(&vm), vm.chip.requests());
    for offset in 0..size_of::<Report>() {
        let mut altered = genuine;
        altered.as_mut_bytes()[offset] ^= 1;
        assert_eq!(quote(&vm, &altered), refused, "byte {offset}");
    }
    let itself = local::as_target(&enclave());
    let for_itself = vm.keys.ereport(&vm, &enclave(), &itself, &[0; 64]).unwrap();
    assert_eq!(quote(&vm, &for_itself), refused);
    assert_eq!(quote(&vm, &report(&Vm::on(settings()))), refused);
    assert_eq!(vm.chip.requests(), requests);
}

#[test]
fn a_cpusvn_beyond_the_platform_gets_no_root_and_is_never_shown() {
    for claimed in [cpusvn(LATER_TCB, 0), cpusvn(Tcb::DEFAULT, 1)] {
        let vm = Vm::blank(settings(), &LAUNCH);
        let refused = Err(Refusal::Sgx(ErrorCode::InvalidCpuSvn));
        assert_eq!(vm.change(fleet::call::FOUND, &claimed.0), refused);
        assert_eq!(report(&vm).body.cpusvn, [0; 16]);
        assert_eq!(
            vm.call(call::CPUSVN, 0, 0, 0).0,
            Err(Refusal::Migration(NO_RECORD))
        );
    }
    let vm = Vm::on(at_tcb(LATER_TCB));
    vm.call(call::CPUSVN, 0, 0, 0).0.unwrap();
    let versions = [Tcb::DEFAULT, LATER_TCB].map(|tcb| cpusvn(tcb, 0).0);
    assert_eq!(&vm.memory.lock()[..32], versions.as_bytes());
}

#[test]
fn each_boot_has_its_own_attestation_key() {
    let vm = Vm::on(without_certificates(settings()));
    assert_eq!(aik(&vm), aik(&vm));
    assert_ne!(aik(&vm), aik(&Vm::on(without_certificates(settings()))));
}

#[test]
fn only_a_later_policy_of_the_owner_is_taken_and_it_changes_no_key() {
    let none = Permissions::empty();
    let (host_data, second) = policy(1, 2, none);
    let owned = || {
        Vm::on(without_certificates(Settings {
            host_data,
            ..settings()
        }))
    };
    let vm = owned();
    assert_eq!(output(&vm, call::READ_POLICY), Ok(Vec::new()));
    assert_eq!(load(&vm, &second), Ok(()));
    assert_eq!(load(&vm, &second), Ok(()));

    let (_, third) = policy(1, 3, Permissions::EXPORT);
    let mut forged = third.clone();
    forged[16] += 1;
    for (bytes, cause) in [
        (policy(1, 1, none).1, policy_refusal::SUPERSEDED),
        (
            policy(1, 2, Permissions::EXPORT).1,
            policy_refusal::SUPERSEDED,
        ),
        (policy(2, 3, none).1, policy_refusal::OTHER_OWNER),
        (forged, policy_refusal::BAD_SIGNATURE),
        (third[..200].into(), policy_refusal::UNREADABLE),
        (Vec::new(), policy_refusal::UNREADABLE),
        ([0; 4000].into(), policy_refusal::UNREADABLE),
    ] {
        assert_eq!(load(&vm, &bytes), Err(cause));
    }
    assert_eq!(output(&vm, call::READ_POLICY), Ok(second));

    assert_eq!(load(&vm, &third), Ok(()));
    let bytes = quote(&vm, &report(&vm)).unwrap();
    assert_eq!(Quote::parse(&bytes).unwrap().policy(), Some(&third[..]));
    let key = vm.key(&enclave(), &request()).unwrap();
    assert_eq!(owned().key(&enclave(), &request()), Ok(key));

    let unowned = Vm::on(settings());
    assert_eq!(load(&unowned, &third), Err(policy_refusal::OTHER_OWNER));
}

#[test]
fn bad_buffers_are_refused() {
    let vm = Vm::on(without_certificates(settings()));
    let size = quote(&vm, &report(&vm)).unwrap().len() as u64;
    let short = vm.call(call::QUOTE, 0, size - 1, INPUT);
    assert_eq!(short, (Err(Refusal::InvalidParameter), size));
    let end = MEMORY_SIZE - 8;
    for (number, rcx, rdx, r8) in [
        (call::QUOTING_TARGET, end, 0, 0),
        (call::QUOTE, end, 8192, INPUT),
        (call::QUOTE, 0, 8192, u64::MAX),
        (call::LOAD_POLICY, end, 300, 0),
        (call::CPUSVN, end, 0, 0),
    ] {
        let (status, _) = vm.call(number, rcx, rdx, r8);
        assert_eq!(status, Err(Refusal::InvalidAddress), "{number:#x}");
    }
    assert_eq!(vm.call(0x1ff, 0, 0, 0).0, Err(Refusal::UnsupportedCall));
}
