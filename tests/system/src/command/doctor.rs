//! `nestedsgx doctor` names each fault and its cure.

use std::process::Command;

use super::installation_without;
use crate::run::shell;
use nestedsgx_rig::{Cases, Run, Status, Suite, cases, nestedsgx};
use serde_json::Value;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        a_ready_host_passes,
        a_host_without_qemu_or_a_kernel_fails,
        a_machine_without_the_firmware_is_no_guest,
        a_guest_tells_noexec_from_a_forbidden_and_a_missing_device,
    ];
    Suite::new("command::doctor", || ()).cases(cases).boxed()
}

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

fn a_ready_host_passes(_: &mut ()) {
    let report = nestedsgx().args(["doctor", "--json"]).run().ok();
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["role"], "host");
    assert_problems(&report, &[]);
}

fn a_host_without_qemu_or_a_kernel_fails(_: &mut ()) {
    let prefix = tempfile::tempdir().unwrap();
    let mut command = Command::new(installation_without(prefix.path(), "vmlinuz"));
    let output = command.arg("doctor").env("PATH", "/absent").run();
    assert_eq!(output.status, Status::Exited(1));
    assert!(
        output
            .stdout
            .contains("cure: install Debian's package qemu-system-x86")
    );
    let report = serde_json::from_str(&command.arg("--json").run().stdout).unwrap();
    assert_problems(&report, &[&["failed qemu"], &["failed kernel", "vmlinuz"]]);
}

fn a_machine_without_the_firmware_is_no_guest(_: &mut ()) {
    let output = nestedsgx().args(["doctor", "--guest", "--json"]).run();
    assert_eq!(output.status, Status::Exited(1));
    let found = problems(&serde_json::from_str(&output.stdout).unwrap());
    assert!(
        found
            .iter()
            .any(|problem| problem.starts_with("failed svsm")),
        "{found:#?}"
    );
}

fn a_guest_tells_noexec_from_a_forbidden_and_a_missing_device(_: &mut ()) {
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
    let reports = shell(&[], script).run().ok();
    let reports: Vec<Value> = serde_json::Deserializer::from_str(&reports)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let [healthy, noexec, outsider, member, no_nosgx, no_driver] = &reports[..] else {
        panic!("{reports:#?}");
    };
    let provision: &[&str] = &["warning provision-device", "forbidden", "sgx_prv"];
    assert_eq!(healthy["role"], "guest");
    assert_problems(healthy, &[]);
    assert_problems(noexec, &[&["failed dev-exec", "noexec", "remount,exec"]]);
    let forbidden: &[&str] = &["failed", "forbidden", "join group 4242"];
    assert_problems(outsider, &[forbidden, forbidden, provision]);
    assert_problems(member, &[provision]);
    assert_problems(no_nosgx, &[&["failed nosgx"]]);
    assert_problems(
        no_driver,
        &[&["failed driver"], &["missing"], &["missing"], &["missing"]],
    );
}
