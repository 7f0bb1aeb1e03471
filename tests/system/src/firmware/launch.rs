//! Launches that the firmware must refuse, and what a launch measures. None gets as far as Linux.

use super::{Log, with};
use nestedsgx_rig::{Cases, Launch, Machine, Run, Suite, cases};
use nestedsgx_rig::{built, folder, measurement, nestedsgx, root, simulated_launch};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// Ends the VM as soon as it has been measured.
const BAD_LEVEL: &str = "--qemu-arg=-fw_cfg --qemu-arg=opt/org.nestedsgx/guest-vmpl,string=0";
const LIFETIME: Duration = Duration::from_secs(100);

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = Suite::new("firmware::launch", || ()).cases(cases![
        ovmf_starts_from_the_igvm_file_and_leaves_its_measurement,
        a_launch_with_no_usable_ovmf_is_refused_with_its_cause,
        it_does_not_start_without_restricted_injection,
        it_does_not_start_without_debug_swap,
        it_does_not_start_if_the_host_intercepts_its_barriers,
        a_missing_ghcb_feature_is_named,
        the_guest_cannot_be_given_vmpl0,
        an_epc_that_does_not_fit_is_refused_with_the_sizes,
        the_measurement_is_the_computed_one_whatever_the_vcpus_and_the_epc,
        extra_vmsas_and_other_features_change_the_measurement_and_fail_an_id_block,
        only_the_legacy_launch_runs_the_hosts_code_at_vmpl0_and_not_under_our_measurement,
        it_serves_nothing_under_another_measurement_than_the_computed_one,
        a_memory_map_that_cannot_be_true_is_refused,
        ram_that_is_only_in_the_memory_map_is_never_used,
        a_firmware_page_that_is_remapped_or_aliased_stops_the_vm,
        an_event_that_cannot_be_survived_stops_the_vm,
        a_boot_does_not_go_on_past_a_refusal_or_a_senseless_reply,
    ]);
    vec![suite.boxed()]
}

fn firmware() -> PathBuf {
    built("lib/nestedsgx/svsm.igvm")
}

fn mock_ovmf() -> PathBuf {
    built("tests/firmware/ovmf.fd")
}

fn host(options: &str) -> Launch {
    with(Machine::launch().lifetime(LIFETIME), options).args(["--verbose"])
}

#[track_caller]
fn refused(launch: Launch) -> Log {
    Log::of_stopped(launch.run(["true"]))
}

/// Requires that the firmware stops the VM before Linux starts, and says `cause`.
#[track_caller]
fn stops_with(cause: &str, launch: Launch) -> Log {
    let log = refused(launch);
    log.has(&format!("svsm: fatal: .*{cause}"));
    log.lacks("Linux version");
    log
}

/// The measurement that the simulator's AMD-SP took.
#[track_caller]
fn measured(log: &Log) -> String {
    let mut lines = log.0.lines();
    let found = lines.find_map(|line| line.strip_prefix("snp-sim: launch measurement "));
    found.expect("nothing was measured").into()
}

#[track_caller]
fn launched(options: &str) -> String {
    measured(&refused(with(host(options), BAD_LEVEL)))
}

/// The logs of `nestedsgx launch` with no kernel. Only its VM's end makes it return.
fn without_a_kernel(option: &str, file: &Path, options: &str) -> Log {
    let state = folder();
    let mut launch = simulated_launch();
    launch.args(["--cpus", "1"]);
    launch
        .arg(option)
        .arg(file)
        .arg("--state")
        .arg(state.path());
    let launch = launch.args(options.split_whitespace()).start();
    Log::of(launch.wait_for(LIFETIME))
}

/// Writes the firmware with the mock of OVMF in it to this folder.
fn with_ovmf(folder: &Path) -> PathBuf {
    let igvm = folder.join("igvm");
    let mut launch = nestedsgx();
    launch
        .args(["launch", "--print", "--ovmf"])
        .arg(mock_ovmf());
    launch.arg("--write-igvm").arg(&igvm);
    launch.arg("--state").arg(folder.join("state")).run().ok();
    igvm
}

fn ovmf_starts_from_the_igvm_file_and_leaves_its_measurement(_: &mut ()) {
    let (folder, computed) = (folder(), measurement(&firmware()));
    let igvm = with_ovmf(folder.path());
    assert_eq!(measurement(&igvm), computed);
    // QEMU would leave this much memory in one piece, across OVMF's PCI window.
    let log = without_a_kernel("--igvm", &igvm, "--memory 2560M");
    log.has(&computed).has("all is in place");
}

fn a_launch_with_no_usable_ovmf_is_refused_with_its_cause(_: &mut ()) {
    without_a_kernel("--igvm", &firmware(), "").has("has no OVMF in it");
    without_a_kernel("--ovmf", &root().join("README.md"), "").has("give an OVMF.fd");
    without_a_kernel("--ovmf", &built("bin/nestedsgx"), "").has("at most 4 MiB");
    let with_mock = |options| without_a_kernel("--ovmf", &mock_ovmf(), options);
    with_mock("--print").has("add --write-igvm");
    with_mock("--kernel-arg quiet").has("cannot be used with");
    with_mock("--memory 2560M --qemu-arg=-machine --qemu-arg=max-ram-below-4g=4G")
        .has("svsm: fatal: cannot start OVMF: there is RAM between 2 and 4 GiB");
}

fn it_does_not_start_without_restricted_injection(_: &mut ()) {
    let launch = host("--sim restricted-injection=off");
    stops_with("Restricted Injection is off", launch);
}

fn it_does_not_start_without_debug_swap(_: &mut ()) {
    stops_with("DebugSwap is off", host("--sim debug-swap=off"));
}

fn it_does_not_start_if_the_host_intercepts_its_barriers(_: &mut ()) {
    stops_with("intercepts MSR 0x48", host("--sim intercept-barriers=on"));
}

fn a_missing_ghcb_feature_is_named(_: &mut ()) {
    for (features, missing) in [
        ("0x31", "AP Creation"),
        ("0x33", "Restricted Injection"),
        ("0x1f", "Multi-VMPL"),
    ] {
        let launch = host(&format!("--sim ghcb-features={features}"));
        stops_with(&format!("GHCB feature {missing:?}"), launch);
    }
}

fn the_guest_cannot_be_given_vmpl0(_: &mut ()) {
    stops_with("guest-vmpl is 0", host(BAD_LEVEL));
}

/// The memory is split at the PCI hole, which only the firmware knows.
fn an_epc_that_does_not_fit_is_refused_with_the_sizes(_: &mut ()) {
    let launch = host("--epc 2560M --memory 4G");
    stops_with("EPC of 2560 MiB does not fit in [0-9]+ MiB", launch);
}

fn the_measurement_is_the_computed_one_whatever_the_vcpus_and_the_epc(_: &mut ()) {
    let computed = measurement(&firmware());
    assert_eq!(launched("--cpus 1"), computed);
    assert_eq!(launched("--cpus 2 --epc 8M"), computed);
    assert_eq!(launched("--cpus 4 --kernel-arg quiet"), computed);
}

fn extra_vmsas_and_other_features_change_the_measurement_and_fail_an_id_block(_: &mut ()) {
    let folder = folder();
    let in_folder = |words: &str| -> Command {
        let mut command = nestedsgx();
        command.args(words.split(' ')).current_dir(&folder);
        command
    };
    in_folder("policy keygen key").run().ok();
    let sign = "measure --id-block id --key key --guest-svn 1";
    in_folder(sign).run().ok();
    for option in ["extra-vmsas=1", "debug-swap=off"] {
        let options = format!("--cpus 2 --sim {option}");
        assert_ne!(launched(&options), measurement(&firmware()));
        let signed = host(&options).option("--id-block", folder.path().join("id"));
        refused(signed).has("BAD_MEASUREMENT");
    }
}

/// The host puts its code in the room for OVMF, and runs a second vCPU if that has a VMSA.
fn only_the_legacy_launch_runs_the_hosts_code_at_vmpl0_and_not_under_our_measurement(_: &mut ()) {
    let (folder, computed) = (folder(), measurement(&firmware()));
    let attacker = host("--cpus 2 --sim hostile=run-reset-vector");
    let attacker = attacker.option("--igvm", with_ovmf(folder.path()));
    let launch = |kind: &str| with(attacker.clone(), &format!("--sim vmsa-launch={kind}"));

    let log = refused(launch("legacy-unchecked"));
    log.has(r"reason 7:1 \(APIC ID 1, VMPL0, ring 0, RIP 0xffff");
    assert_ne!(measured(&log), computed);

    let log = stops_with("guest-vmpl is 0", with(launch("direct"), BAD_LEVEL));
    assert_eq!(measured(&log), computed);
    log.lacks("hostile host");

    refused(launch("legacy")).has("without direct VMSAs");
}

fn it_serves_nothing_under_another_measurement_than_the_computed_one(_: &mut ()) {
    let cause = "launch measurement is not the computed one";
    stops_with(cause, host("--cpus 2 --sim vmsa-launch=legacy-unchecked"));
    // A host cannot pass the check by failing the request for the report.
    let failing = "--sim extra-vmsas=1 --sim dropped-requests=3 --sim throttle=5";
    stops_with(cause, host(failing));
    let legacy = "--qemu-arg=-fw_cfg --qemu-arg=opt/snp-sim/vmsa-launch,string=legacy-unchecked";
    without_a_kernel("--ovmf", &mock_ovmf(), legacy).has(cause);
}

/// Requires that the host made the attack, and that the firmware said `cause`.
#[track_caller]
fn attack_stops_with(attack: &str, cause: &str) {
    let log = stops_with(cause, host(&format!("--sim hostile={attack}")));
    log.has(&format!("hostile host: {attack}"));
}

fn a_memory_map_that_cannot_be_true_is_refused(_: &mut ()) {
    attack_stops_with("overlapping-map", "memory map has ranges that overlap");
    attack_stops_with("distant-map", "memory map has RAM above");
    attack_stops_with("splintered-map", "memory map has more than");
}

/// On hardware the firmware would wait in PVALIDATE for the host to supply a page.
fn ram_that_is_only_in_the_memory_map_is_never_used(_: &mut ()) {
    let log = refused(host("--sim hostile=phantom-map"));
    log.has("rmp_violation.*VMPL0 .*no memory there to validate");
}

fn a_firmware_page_that_is_remapped_or_aliased_stops_the_vm(_: &mut ()) {
    attack_stops_with("remap-stack", "exception 29 .*error code 0x404");
    attack_stops_with("alias-pages", "exception 29 .*error code 0x404");
}

fn an_event_that_cannot_be_survived_stops_the_vm(_: &mut ()) {
    attack_stops_with("nest-hv", "#HV before the last one was handled");
    attack_stops_with("forge-machine-check", "machine check");
}

fn a_boot_does_not_go_on_past_a_refusal_or_a_senseless_reply(_: &mut ()) {
    attack_stops_with("refuse-requests", "the host refused");
    attack_stops_with("scramble-replies", "the host refused");
}
