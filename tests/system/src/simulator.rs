//! The simulator against AMD's manuals, with the guest in `snp-sim/conformance`.

use nestedsgx_rig::{BareRun, Cases, Run as _, Suite, built, cases, folder};
use serde_json::Value;
use std::process::Command;

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = Suite::new("simulator", || ()).cases(cases![
        the_machine_behaves_as_the_manuals_say,
        what_hardware_would_stop_ends_the_vm_with_its_cause,
        options_give_other_hosts,
        a_host_can_resume_vmpl0_without_a_call,
        a_host_can_inject_hv_at_every_instruction,
        ap_creation_for_the_guest_only_wakes_vmpl0_unless_the_host_switches,
        a_host_can_drop_an_ipi,
        instructions_are_counted_exactly,
    ]);
    vec![suite.boxed()]
}

struct Run {
    console: String,
    /// The launch measurement is the one that the `igvm` crate computes.
    measured_as_built: bool,
    stats: Value,
    cause: String,
    message: String,
}

fn boot(scenario: u32, machine: &[&str], options: &[(&str, &str)]) -> Run {
    let folder = folder();
    let igvm = folder.path().join("guest.igvm");
    let mut write = Command::new(built("snp-sim/write-igvm"));
    write.arg(built("snp-sim/conformance"));
    let measurement = write.arg(scenario.to_string()).arg(&igvm).run().ok();
    let BareRun { console, events } = BareRun::launch(&igvm, machine, options);
    let [.., stats, stop] = &events[..] else {
        panic!("the VM did not stop");
    };
    Run {
        console,
        measured_as_built: events[0]["measurement"] == measurement,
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

fn the_machine_behaves_as_the_manuals_say(_: &mut ()) {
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

fn what_hardware_would_stop_ends_the_vm_with_its_cause(_: &mut ()) {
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

fn options_give_other_hosts(_: &mut ()) {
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

fn a_host_can_resume_vmpl0_without_a_call(_: &mut ()) {
    let run = boot(10, &[], &[("wake-vmpl0", "on")]);
    assert_finished(&run);
    assert_eq!(run.console, "guest_exit_code: 0x60\n");
}

fn a_host_can_inject_hv_at_every_instruction(_: &mut ()) {
    let run = boot(11, &[], &[("hv-storm", "1000")]);
    assert_finished(&run);
    assert!(run.console.starts_with("ok "));
}

fn ap_creation_for_the_guest_only_wakes_vmpl0_unless_the_host_switches(_: &mut ()) {
    for (switches, console) in [("off", "vmpl1_ran: 0x0\n"), ("on", "vmpl1_ran: 0x1\n")] {
        let run = boot(14, &["-smp", "2"], &[("ap-creation-switches", switches)]);
        assert_finished(&run);
        assert_eq!(run.console, console);
    }
}

fn a_host_can_drop_an_ipi(_: &mut ()) {
    let run = boot(13, &[], &[("hostile", "drop-ipis")]);
    assert_finished(&run);
    assert_eq!(run.console, "doorbell: 0x0\ndropped: 0x1\n");
}

fn instructions_are_counted_exactly(_: &mut ()) {
    let counting = [("count-instructions", "on")];
    let run = boot(12, &["-icount", "shift=0"], &counting);
    assert_finished(&run);
    assert!(run.console.contains("ok idle_time_is_not_counted"));
    assert!(run.stats["instructions"]["enclave"].as_u64() > Some(2000));
    let run = boot(12, &[], &counting);
    assert_eq!(run.cause, "launch_failed");
    assert!(run.message.contains("-icount shift=0"));
}
