//! What a seal key outlives, and what it does not.

use nestedsgx_abi::sgx::{ErrorCode, KeyRequest};
use nestedsgx_amd_sp::{Launch, Settings, Tcb};

use super::chip::{LAUNCH, signed};
use super::vm::{LATER_TCB, Vm, at_tcb, cpusvn, enclave, request, settings};
use crate::keys::{CpuSvn, KeyError};

const TOO_NEW: Result<[u8; 16], KeyError> = Err(KeyError::Sgx(ErrorCode::InvalidCpuSvn));
const OTHER_FIRMWARE: Launch = Launch {
    measurement: [0x4e; 48],
    ..LAUNCH
};

fn key_at(vm: &Vm, cpusvn: CpuSvn) -> Result<[u8; 16], KeyError> {
    let cpusvn = cpusvn.0;
    vm.key(
        &enclave(),
        &KeyRequest {
            cpusvn,
            ..request()
        },
    )
}

#[test]
fn a_key_outlives_a_reboot_and_is_out_of_reach_of_any_other_launch() {
    let now = cpusvn(Tcb::DEFAULT, 0);
    let key = |settings, launch: &Launch| key_at(&Vm::launch(settings, launch, now), now).unwrap();
    let ours = key(settings(), &LAUNCH);
    let (entropy, policy, host_data) = ([0; 32], LAUNCH.policy | 1 << 19, [1; 32]);
    assert_eq!(ours, key(settings(), &Launch { entropy, ..LAUNCH }));
    assert_ne!(ours, key(Settings::new([2; 32]), &LAUNCH));
    assert_ne!(ours, key(settings(), &OTHER_FIRMWARE));
    assert_ne!(ours, key(settings(), &Launch { policy, ..LAUNCH }));
    assert_ne!(
        ours,
        key(
            Settings {
                host_data,
                ..settings()
            },
            &LAUNCH
        )
    );
    assert_ne!(ours, key(signed(&LAUNCH, 1, 0, 0, 0), &LAUNCH));
}

#[test]
fn a_signed_upgrade_opens_older_data_and_a_downgrade_does_not_open_newer() {
    let (first, second) = (cpusvn(Tcb::DEFAULT, 1), cpusvn(Tcb::DEFAULT, 2));
    let boot = |launch: &Launch, signer, family, image, svn| {
        Vm::launch(signed(launch, signer, family, image, svn), launch, second)
    };
    let (old, new) = (boot(&LAUNCH, 1, 1, 1, 1), boot(&OTHER_FIRMWARE, 1, 1, 1, 2));
    let key = key_at(&old, first).unwrap();
    assert_eq!(key_at(&new, first), Ok(key));
    assert_ne!(key_at(&new, second).unwrap(), key);
    assert_eq!(key_at(&old, second), TOO_NEW);

    let debug = Launch {
        policy: LAUNCH.policy | 1 << 19,
        ..LAUNCH
    };
    for stranger in [
        boot(&LAUNCH, 2, 1, 1, 1),
        boot(&LAUNCH, 1, 2, 1, 1),
        boot(&LAUNCH, 1, 1, 2, 1),
        boot(&debug, 1, 1, 1, 1),
    ] {
        assert_ne!(key_at(&stranger, first).unwrap(), key);
    }
}

/// virtee/snpguest#156 and gramineproject/gramine#855.
#[test]
fn a_tcb_update_changes_no_key_and_adds_one_when_the_operator_says_so() {
    let (old, new) = (cpusvn(Tcb::DEFAULT, 0), cpusvn(LATER_TCB, 0));
    let key = key_at(&Vm::on(settings()), old).unwrap();

    let updated = Vm::on(at_tcb(LATER_TCB));
    assert_eq!(key_at(&updated, old), Ok(key));
    assert_eq!(key_at(&updated, new), TOO_NEW);

    let advanced = Vm::launch(at_tcb(LATER_TCB), &LAUNCH, new);
    assert_eq!(key_at(&advanced, old), Ok(key));
    assert_ne!(key_at(&advanced, new).unwrap(), key);

    let rolled_back = Vm::launch(settings(), &LAUNCH, new);
    assert_eq!(key_at(&rolled_back, new), TOO_NEW);
    assert_eq!(key_at(&rolled_back, old), Ok(key));
}

#[test]
fn a_failing_host_delays_a_key_and_cannot_change_it() {
    let vm = Vm::on(Settings {
        dropped_requests: 3,
        throttle: 9,
        ..settings()
    });
    let attempt = || vm.key(&enclave(), &request());
    assert_eq!(attempt(), Err(KeyError::Unavailable));
    let key = (0..20).find_map(|_| attempt().ok()).unwrap();
    assert_eq!(Ok(key), Vm::on(settings()).key(&enclave(), &request()));
}

#[test]
fn asking_for_many_old_versions_does_not_evict_the_current_root() {
    let vm = Vm::on(settings());
    let at = |microcode| {
        cpusvn(
            Tcb {
                microcode,
                ..Tcb::DEFAULT
            },
            0,
        )
    };
    let current = at(Tcb::DEFAULT.microcode);
    let (key, oldest) = (key_at(&vm, current), key_at(&vm, at(0)));
    (1..20).for_each(|microcode| assert_ne!(key_at(&vm, at(microcode)), oldest));
    let requests = vm.chip.requests();
    assert_eq!(key_at(&vm, current), key);
    assert_eq!(vm.chip.requests(), requests);
    assert_eq!(key_at(&vm, at(0)), oldest);
}
