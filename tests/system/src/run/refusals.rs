//! What `run` refuses before it starts a machine.

use super::{shell, shell_with};
use crate::command::{assert_fails, installation_without};
use nestedsgx_rig::{Cases, Run, Status, Suite, cases};
use std::net::TcpListener;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        a_missing_qemu_is_named_with_its_package,
        each_missing_part_is_named,
        an_impossible_machine_is_refused_with_its_cause,
        wrong_usage_has_status_2,
    ];
    Suite::new("run::refusals", || ()).cases(cases).boxed()
}

fn a_missing_qemu_is_named_with_its_package(_: &mut ()) {
    let output = shell(&[], "true").env("PATH", "/absent").run();
    assert_fails(
        &output,
        125,
        "no qemu-system-x86_64 on PATH; install Debian's package",
    );
}

fn each_missing_part_is_named(_: &mut ()) {
    for part in [
        "vmlinuz",
        "svsm.igvm",
        "snp-sim",
        "nestedsgx.ko",
        "init",
        "modules",
    ] {
        let prefix = tempfile::tempdir().unwrap();
        let output = shell_with(&installation_without(prefix.path(), part), &[], "true").run();
        assert_fails(&output, 125, &format!("lib/nestedsgx/{part}"));
    }
}

fn an_impossible_machine_is_refused_with_its_cause(_: &mut ()) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let cases: [(&[&str], &str); 12] = [
        (
            &["--epc", "2G", "--memory", "1G"],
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
        assert_fails(&shell(options, "true").run(), 125, cause);
    }
}

fn wrong_usage_has_status_2(_: &mut ()) {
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
        let output = shell(&[option], "true").run();
        assert_eq!(output.status, Status::Exited(2), "{option}");
        assert!(output.stderr.contains(option.split('=').next().unwrap()));
    }
}
