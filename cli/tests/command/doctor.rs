//! `nestedsgx doctor` names each fault and its cure.

use std::process::Command;

use serde_json::Value;

use crate::{installation_without, nestedsgx, shell, stdout_of, text};

/// Each check that did not pass, as "status name: detail; cure".
fn problems(report: &Value) -> Vec<String> {
    let checks = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["status"] != "ok");
    let line = |check: &Value| {
        let [status, name, detail, cure] =
            ["status", "name", "detail", "cure"].map(|key| check[key].as_str().unwrap());
        format!("{status} {name}: {detail}; {cure}")
    };
    checks.map(line).collect()
}

/// Holds that there is one problem for each entry, which has all of the entry's words.
#[track_caller]
fn assert_problems(report: &Value, expected: &[&[&str]]) {
    let found = problems(report);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (problem, words) in found.iter().zip(expected) {
        assert!(
            words.iter().all(|word| problem.contains(word)),
            "{problem} lacks one of {words:?}"
        );
    }
    assert_eq!(
        report["ok"],
        !found.iter().any(|problem| problem.starts_with("failed"))
    );
}

#[test]
fn a_ready_host_passes() {
    let report = stdout_of(
        Command::new(nestedsgx())
            .args(["doctor", "--json"])
            .output()
            .unwrap(),
    );
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["role"], "host");
    assert_problems(&report, &[]);
}

#[test]
fn a_host_without_qemu_or_a_kernel_fails() {
    let prefix = tempfile::tempdir().unwrap();
    let mut command = Command::new(installation_without(prefix.path(), "vmlinuz"));
    let output = command
        .arg("doctor")
        .env("PATH", "/absent")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stdout).contains("cure: install Debian's package qemu-system-x86"));
    let report = serde_json::from_slice(&command.arg("--json").output().unwrap().stdout).unwrap();
    assert_problems(&report, &[&["failed qemu"], &["failed kernel", "vmlinuz"]]);
}

#[test]
fn a_machine_without_the_firmware_is_no_guest() {
    let output = Command::new(nestedsgx())
        .args(["doctor", "--guest", "--json"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    let found = problems(&serde_json::from_slice(&output.stdout).unwrap());
    assert!(
        found
            .iter()
            .any(|problem| problem.starts_with("failed svsm")),
        "{found:#?}"
    );
}

#[test]
fn a_guest_tells_noexec_from_a_forbidden_and_a_missing_device_in_vm() {
    let script = r#"PATH=$PATH:/sbin
        cp "$(command -v nestedsgx)" /dev/shm/nestedsgx
        doctor() { "$@" /dev/shm/nestedsgx doctor --json; }
        user() { setpriv --reuid 1000 --regid 1000 "$@"; }
        doctor
        mount -o remount,noexec /dev; doctor; mount -o remount,exec /dev
        chgrp 4242 /dev/sgx_enclave /dev/NestedSGX; chmod 660 /dev/sgx_enclave /dev/NestedSGX
        doctor user --clear-groups
        doctor user --groups 4242
        echo quiet >/dev/shm/cmdline; mount --bind /dev/shm/cmdline /proc/cmdline; doctor; umount /proc/cmdline
        rmmod nestedsgx; doctor; true"#;
    let reports = stdout_of(shell(&[], script).output().unwrap());
    let reports: Vec<Value> = serde_json::Deserializer::from_str(&reports)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let [healthy, noexec, stranger, member, no_nosgx, no_driver] = &reports[..] else {
        panic!("{reports:#?}");
    };
    let provision: &[&str] = &["warning provision-device", "forbidden", "sgx_prv"];
    assert_eq!(healthy["role"], "guest");
    assert_problems(healthy, &[]);
    assert_problems(noexec, &[&["failed dev-exec", "noexec", "remount,exec"]]);
    let forbidden: &[&str] = &["failed", "forbidden", "join group 4242"];
    assert_problems(stranger, &[forbidden, forbidden, provision]);
    assert_problems(member, &[provision]);
    assert_problems(no_nosgx, &[&["failed nosgx"]]);
    assert_problems(
        no_driver,
        &[&["failed driver"], &["missing"], &["missing"], &["missing"]],
    );
}
