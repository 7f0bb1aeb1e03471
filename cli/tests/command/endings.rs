//! However a run ends, it says why and leaves nothing behind.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::{assert_fails, nestedsgx, shell, start, text};

fn qemu_of(run: &Child) -> Pid {
    let children = Command::new("pgrep")
        .args(["-P", &run.id().to_string()])
        .output()
        .unwrap();
    Pid::from_raw(text(&children.stdout).trim().parse().unwrap()).unwrap()
}

fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn ctrl_c_reaches_the_program_and_stops_one_that_carries_on_in_vm() {
    let run = start(&mut shell(
        &[],
        "trap 'echo caught' INT; echo ready; while :; do sleep 1 & wait; done",
    ));
    let qemu = qemu_of(&run);
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    let output = run.wait_with_output().unwrap();
    assert_eq!(
        (output.status.signal(), &text(&output.stdout)[..]),
        (Some(Signal::INT.as_raw()), "caught\n")
    );
    assert!(!is_running(qemu));
}

#[test]
fn a_signal_during_boot_leaves_no_process_or_file_in_vm() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let top = tempfile::tempdir().unwrap();
        let mut command = shell(&[], "sleep 1000");
        command
            .current_dir(&top)
            .envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, top.path())));
        let mut run = command.spawn().unwrap();
        // The notice comes once QEMU has started.
        std::io::Read::read_exact(run.stderr.as_mut().unwrap(), &mut [0]).unwrap();
        let qemu = qemu_of(&run);
        kill_process(Pid::from_child(&run), signal).unwrap();
        assert_eq!(run.wait().unwrap().signal(), Some(signal.as_raw()));
        assert!((0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(50));
            !is_running(qemu)
        }));
        assert_eq!(fs::read_dir(&top).unwrap().count(), 0);
    }
}

#[test]
fn a_reader_that_leaves_gives_the_program_sigpipe_and_so_us_in_vm() {
    let mut run = start(&mut shell(&[], "exec yes ready"));
    drop(run.stdout.take());
    assert_eq!(run.wait().unwrap().signal(), Some(Signal::PIPE.as_raw()));
}

#[test]
fn a_missing_program_is_named_in_vm() {
    let output = Command::new(nestedsgx())
        .args(["run", "--new-chip", "--timeout", "300", "--", "./absent"])
        .output()
        .unwrap();
    assert_fails(&output, 127, "./absent: No such file");
}

#[test]
fn a_kernel_panic_is_named_in_vm() {
    let output = shell(&[], "echo c >/proc/sysrq-trigger").output().unwrap();
    assert_fails(&output, 125, "kernel panicked: sysrq triggered crash");
    assert!(text(&output.stderr).contains("Call Trace"));
}

#[test]
fn a_firmware_that_stops_or_cannot_launch_is_named_in_vm() {
    let top = tempfile::tempdir().unwrap();
    let no_kernel = crate::installation_without(top.path(), "vmlinuz");
    fs::write(top.path().join("lib/nestedsgx/vmlinuz"), [0x55; 8192]).unwrap();
    let output = crate::shell_with(&no_kernel, &[], "true").output().unwrap();
    assert_fails(&output, 125, "the firmware stopped the VM: ");

    let output = shell(&["--igvm", "lib/nestedsgx/vmlinuz"], "true")
        .current_dir(&top)
        .output()
        .unwrap();
    assert_fails(&output, 125, "the launch failed");
}

#[test]
fn a_machine_that_never_boots_meets_the_watchdog_or_the_timeout_in_vm() {
    let frozen = |limit| {
        shell(&["--qemu-arg=-S", limit, "1"], "true")
            .output()
            .unwrap()
    };
    assert_fails(&frozen("--watchdog"), 125, "did not boot");
    assert_fails(&frozen("--timeout"), 124, "timed out after 1 s");
}

#[test]
fn a_qemu_that_fails_or_is_killed_is_named_in_vm() {
    assert_fails(
        &shell(&["--qemu-arg=-absent"], "true").output().unwrap(),
        125,
        "-absent: invalid option",
    );

    let mut run = shell(&[], "sleep 1000").spawn().unwrap();
    std::io::Read::read_exact(run.stderr.as_mut().unwrap(), &mut [0]).unwrap();
    kill_process(qemu_of(&run), Signal::KILL).unwrap();
    assert_fails(
        &run.wait_with_output().unwrap(),
        125,
        "QEMU ended unexpectedly",
    );
}
