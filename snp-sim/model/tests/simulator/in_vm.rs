//! Boots the guest in `conformance/` on the simulator. `make vm-sim` builds both.

use crate::firmware;
use serde_json::Value;
use std::process::Command;
use std::{env, fs};

struct Run {
    console: String,
    /// The launch measurement is the one that the `igvm` crate computes.
    measured_as_built: bool,
    stats: Value,
    cause: String,
    message: String,
}

fn boot(scenario: u32, machine: &[&str], options: &[(&str, &str)]) -> Run {
    let path = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is unset: `make vm-sim`"));
    let image = fs::read(path("SNP_SIM_GUEST")).unwrap();
    let firmware = firmware::build(&image, scenario, vec![], firmware::DIRECT_VMSA);
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("guest.igvm"), &firmware.file).unwrap();
    let mut qemu = Command::new("timeout");
    qemu.current_dir(&directory)
        .args("120 qemu-system-x86_64 -accel tcg,thread=single -M q35 -nodefaults".split(' '))
        .args("-cpu max,phys-bits=48,la57=off -no-reboot -display none".split(' '))
        .args("-serial file:console -debugcon file:events -initrd guest.igvm".split(' '))
        .args(["-device", "isa-debug-exit,iobase=0xf4,iosize=4"])
        .args(["-kernel", &path("SNP_SIM")])
        .args(machine);
    for (name, value) in [("chip", "thirty-two bytes of chip secret.")]
        .iter()
        .chain(options)
    {
        qemu.args(["-fw_cfg", &format!("opt/snp-sim/{name},string={value}")]);
    }
    let status = qemu.status().unwrap();
    let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    let (console, lines) = (read("console"), read("events"));
    println!("{console}{lines}{status}");
    let events: Vec<Value> = lines
        .lines()
        .map(|l| serde_json::from_str(l).unwrap())
        .collect();
    let [.., stats, stop] = &events[..] else {
        panic!("the VM did not stop");
    };
    let expected = firmware
        .measurement
        .map(|byte| format!("{byte:02x}"))
        .concat();
    Run {
        console,
        measured_as_built: events[0]["measurement"] == expected,
        stats: stats.clone(),
        cause: stop["cause"].as_str().unwrap().into(),
        message: stop["message"].as_str().unwrap().into(),
    }
}

fn assert_finished(run: &Run) {
    assert_eq!(run.cause, "terminated");
    assert!(run.message.contains("reason 3:66"));
    assert!(!run.console.contains("FAILED"));
}

#[test]
fn the_machine_behaves_as_the_manuals_say() {
    // Two sockets of three cores have the APIC IDs 0, 1, 2, 4, 5 and 6.
    let run = boot(0, &["-m", "16G", "-smp", "6,sockets=2,cores=3"], &[]);
    assert_finished(&run);
    assert!(
        run.console
            .ends_with("ok a_stopped_vcpu_left_its_state: 0x403\n")
    );
    assert!(run.measured_as_built);
    let requests = |vmpl| run.stats["exits"][vmpl]["run_vmpl"].as_u64().unwrap();
    // One request was for a level without a VMSA.
    assert_eq!(
        run.stats["vmpl_switches"],
        requests("vmpl0") + requests("vmpl1") - 1
    );
    assert!(run.stats["timer_events"].as_u64() >= Some(1));
}

#[test]
fn what_hardware_would_stop_ends_the_vm_with_its_cause() {
    for (scenario, cause, message) in [
        (1, "rmp_violation", "VMPL1 read at 0x110000"),
        (2, "rmp_violation", "VMPL1 write at 0x110000"),
        (3, "rmp_violation", "VMPL1 execute at 0x110000"),
        (4, "rmp_violation", "VMPL0 read at 0x7fd000: shared access"),
        (5, "rmp_violation", "the guest has no memory there"),
        (6, "terminated", "EFER.SVME is clear"),
        (7, "terminated", "does not mark the page as a VMSA"),
        (8, "triple_fault", "VMPL0"),
    ] {
        let run = boot(scenario, &[], &[]);
        assert_eq!(run.cause, cause);
        assert!(run.message.contains(message));
    }
}

#[test]
fn options_give_other_hosts() {
    let check = |options: &[(&str, &str)], values: [u64; 6], measured_as_built: bool| {
        let run = boot(9, &[], options);
        assert_finished(&run);
        let shown = run
            .console
            .lines()
            .map(|line| line.split_once("0x").unwrap().1);
        let shown: Vec<u64> = shown
            .map(|hex| u64::from_str_radix(hex, 16).unwrap())
            .collect();
        assert_eq!(shown, values);
        assert_eq!(run.measured_as_built, measured_as_built);
    };
    check(&[], [0x3f, 0xa7, 0, 0, 0, 0], true);
    let poor = [
        ("ghcb-features", "0x3b"),
        ("host-pages", "4k"),
        ("trap-devices", "on"),
    ];
    check(&poor, [0x3b, 0xa7, 2, 6, 6, 1], true);
    let plain = [
        ("restricted-injection", "off"),
        ("debug-swap", "off"),
        ("host-pages", "mixed"),
    ];
    check(&plain, [0x3f, 0x07, 2, 0, 6, 0], false);
    let run = boot(9, &[], &[("host-pages", "1g")]);
    assert_eq!(run.cause, "launch_failed");
    assert!(run.message.contains("not \"1g\""));
}

#[test]
fn a_host_can_resume_vmpl0_without_a_call() {
    let run = boot(10, &[], &[("wake-vmpl0", "on")]);
    assert_finished(&run);
    assert_eq!(run.console, "guest_exit_code: 0x60\n");
}

#[test]
fn a_host_can_inject_hv_at_every_instruction() {
    let run = boot(11, &[], &[("hv-storm", "1000")]);
    assert_finished(&run);
    assert!(run.console.starts_with("ok "));
}

#[test]
fn ap_creation_for_the_guest_only_wakes_vmpl0_unless_the_host_switches() {
    for (switches, console) in [("off", "vmpl1_ran: 0x0\n"), ("on", "vmpl1_ran: 0x1\n")] {
        let run = boot(14, &["-smp", "2"], &[("ap-creation-switches", switches)]);
        assert_finished(&run);
        assert_eq!(run.console, console);
    }
}

#[test]
fn a_host_can_drop_an_ipi() {
    let run = boot(13, &[], &[("hostile", "drop-ipis")]);
    assert_finished(&run);
    assert_eq!(run.console, "doorbell: 0x0\ndropped: 0x1\n");
}

#[test]
fn instructions_are_counted_exactly() {
    let counting = [("count-instructions", "on")];
    let run = boot(12, &["-icount", "shift=0"], &counting);
    assert_finished(&run);
    assert!(run.console.contains("ok idle_time_is_not_counted"));
    assert!(run.stats["instructions"]["enclave"].as_u64() > Some(2000));
    let run = boot(12, &[], &counting);
    assert_eq!(run.cause, "launch_failed");
    assert!(run.message.contains("-icount shift=0"));
}
