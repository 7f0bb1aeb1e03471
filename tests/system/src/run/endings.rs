//! However a run ends, it says why and leaves nothing behind.

use std::fs;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use super::{qemu_of, shell, shell_with, start};
use crate::command::{assert_fails, installation_without};
use nestedsgx_rig::{Cases, Machine, Run, Signal, Status, Suite, cases, wait_until};
use rustix::process::{Pid, kill_process};

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        ctrl_c_reaches_the_program_and_stops_one_that_carries_on,
        a_signal_during_boot_leaves_no_process_or_file,
        a_reader_that_leaves_gives_the_program_sigpipe_and_so_us,
        a_missing_program_is_named,
        a_kernel_panic_is_named,
        a_firmware_that_stops_or_cannot_launch_is_named,
        a_machine_that_never_boots_meets_the_watchdog_or_the_timeout,
        a_qemu_that_fails_or_is_killed_is_named,
    ];
    Suite::new("run::endings", || ()).cases(cases).boxed()
}

/// What `run` says once QEMU has started.
const NOTICE: &str = "no protection";

fn is_running(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn ctrl_c_reaches_the_program_and_stops_one_that_carries_on(_: &mut ()) {
    let run = start(&mut shell(
        &[],
        "trap 'echo caught' INT; echo ready; while :; do sleep 1 & wait; done",
    ));
    let qemu = qemu_of(&run);
    run.signal(Signal::INT);
    let output = run.wait();
    assert_eq!(output.status, Status::Signalled(Signal::INT.as_raw()));
    assert_eq!(output.stdout, "ready\ncaught\n");
    assert!(!is_running(qemu));
}

fn a_signal_during_boot_leaves_no_process_or_file(_: &mut ()) {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let top = tempfile::tempdir().unwrap();
        let mut command = shell(&["--cold-boot"], "sleep 1000");
        command
            .current_dir(&top)
            .envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, top.path())));
        let run = command.start();
        run.await_output(NOTICE);
        let qemu = qemu_of(&run);
        run.signal(signal);
        assert_eq!(run.wait().status, Status::Signalled(signal.as_raw()));
        wait_until("QEMU has ended", || !is_running(qemu));
        assert_eq!(fs::read_dir(&top).unwrap().count(), 0);
    }
}

fn a_reader_that_leaves_gives_the_program_sigpipe_and_so_us(_: &mut ()) {
    let mut command = shell(&[], "exec yes");
    command.stdin(Stdio::null()).stderr(Stdio::null());
    let mut run = command.stdout(Stdio::piped()).spawn().unwrap();
    run.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(run.wait().unwrap().signal(), Some(Signal::PIPE.as_raw()));
}

fn a_missing_program_is_named(_: &mut ()) {
    let output = Machine::launch().run(["./absent"]);
    assert_fails(&output, 127, "./absent: No such file");
}

fn a_kernel_panic_is_named(_: &mut ()) {
    let output = shell(&[], "echo c >/proc/sysrq-trigger").run();
    assert_fails(&output, 125, "kernel panicked: sysrq triggered crash");
    assert!(output.stderr.contains("Call Trace"));
}

fn a_firmware_that_stops_or_cannot_launch_is_named(_: &mut ()) {
    let top = tempfile::tempdir().unwrap();
    let no_kernel = installation_without(top.path(), "vmlinuz");
    fs::write(top.path().join("lib/nestedsgx/vmlinuz"), [0x55; 8192]).unwrap();
    let output = shell_with(&no_kernel, &[], "true").run();
    assert_fails(&output, 125, "the firmware stopped the VM: ");

    let output = shell(&["--igvm", "lib/nestedsgx/vmlinuz"], "true")
        .current_dir(&top)
        .run();
    assert_fails(&output, 125, "the launch failed");
}

fn a_machine_that_never_boots_meets_the_watchdog_or_the_timeout(_: &mut ()) {
    let frozen = |limit| shell(&["--qemu-arg=-S", limit, "1"], "true").run();
    assert_fails(&frozen("--watchdog"), 125, "did not boot");
    assert_fails(&frozen("--timeout"), 124, "timed out after 1 s");

    // The watchdog is more patient with a clock that counts instructions.
    let counting = "--qemu-arg=-S --count-instructions --watchdog=1 --timeout=3";
    let counting: Vec<&str> = counting.split(' ').collect();
    assert_fails(&shell(&counting, "true").run(), 124, "timed out after 3 s");
}

fn a_qemu_that_fails_or_is_killed_is_named(_: &mut ()) {
    assert_fails(
        &shell(&["--qemu-arg=-absent"], "true").run(),
        125,
        "-absent: invalid option",
    );

    let run = shell(&[], "sleep 1000").start();
    run.await_output(NOTICE);
    kill_process(Pid::from_raw(qemu_of(&run)).unwrap(), Signal::KILL).unwrap();
    assert_fails(&run.wait(), 125, "QEMU ended unexpectedly");
}
