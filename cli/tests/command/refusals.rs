//! What `run` refuses before it starts a machine.

use std::net::TcpListener;

use crate::{assert_fails, installation_without, shell, shell_with, text};

#[test]
fn a_missing_qemu_is_named_with_its_package() {
    let output = shell(&[], "true").env("PATH", "/absent").output().unwrap();
    assert_fails(
        &output,
        125,
        "no qemu-system-x86_64 on PATH; install Debian's package",
    );
}

#[test]
fn each_missing_part_is_named() {
    for part in [
        "vmlinuz",
        "svsm.igvm",
        "snp-sim",
        "nestedsgx.ko",
        "init",
        "modules",
    ] {
        let prefix = tempfile::tempdir().unwrap();
        let output = shell_with(&installation_without(prefix.path(), part), &[], "true")
            .output()
            .unwrap();
        assert_fails(&output, 125, &format!("lib/nestedsgx/{part}"));
    }
}

#[test]
fn an_impossible_machine_is_refused_with_its_cause() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let cases: [(&[&str], &str); 12] = [
        (
            &["--epc", "2G"],
            "an EPC of 2048 MiB does not fit in 1024 MiB",
        ),
        (&["--epc", "1G", "--memory", "1G"], "--memory 1408M"),
        (&["--memory", "60T"], "this host has only"),
        (&["--publish", &port], "Address already in use"),
        (
            &["--stats", "/absent/stats.json"],
            "--stats to /absent/stats.json",
        ),
        (
            &["--state", "/dev/null/state"],
            "/dev/null/state for --state",
        ),
        (&["--share", "/absent"], "share /absent: No such file"),
        (&["--share", "/etc/passwd"], "Not a directory"),
        (&["--reach=a:80", "--reach=b:80"], "port 80 is named twice"),
        (&["--share", "/"], "name another folder"),
        (&["--igvm", "/absent.igvm"], "/absent.igvm"),
        (&["--igvm", "/"], "not a regular file"),
    ];
    for (options, cause) in cases {
        assert_fails(&shell(options, "true").output().unwrap(), 125, cause);
    }
}

#[test]
fn wrong_usage_has_status_2() {
    for option in [
        "--cpus=0",
        "--memory=512",
        "--epc=x",
        "--watchdog=-1",
        "--publish=0",
        "--reach=80",
        "--network=../a",
        "--name=alone",
        "--sim=a,b=c",
    ] {
        let output = shell(&[option], "true").output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{option}");
        assert!(text(&output.stderr).contains(option.split('=').next().unwrap()));
    }
}
