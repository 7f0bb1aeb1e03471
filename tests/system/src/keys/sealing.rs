//! What sealed data outlives, over several boots.

use super::holder::{self, Holder};
use super::policies;
use nestedsgx_rig::{Cases, Launch, Machine, Output, Run, Status, Suite, cases};
use nestedsgx_rig::{built, folder, free_port, measurement, nestedsgx, quote};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const LATER_TCB: [&str; 2] = ["--sim", "tcb=4.0.25.219"];

pub fn suites() -> Vec<Box<dyn Cases>> {
    let suite = Suite::new("keys::sealing", || ()).cases(cases![
        sealed_data_follows_the_chip_the_firmware_and_the_signer,
        sealed_data_outlives_a_signed_upgrade_a_tcb_update_and_a_new_policy,
        files_that_are_no_policy_or_id_block_are_refused_before_the_boot,
    ]);
    vec![suite.boxed()]
}

fn firmware() -> PathBuf {
    built("lib/nestedsgx/svsm.igvm")
}

/// Writes another build of the firmware, in which one letter of a message differs.
fn alter_firmware(folder: &Path) -> PathBuf {
    const MESSAGE: &[u8] = b"must be a decimal number";
    let mut bytes = fs::read(firmware()).unwrap();
    let found = bytes.windows(MESSAGE.len()).position(|it| it == MESSAGE);
    bytes[found.expect("the firmware lacks the message")].make_ascii_uppercase();
    let altered = folder.join("altered.igvm");
    fs::write(&altered, bytes).unwrap();
    assert_ne!(measurement(&altered), measurement(&firmware()));
    altered
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    assert!(matches!(output.status, Status::Exited(1..)), "{output}");
    assert!(output.says(cause), "wanted {cause:?}, got {output}");
}

/// Boots a machine for `work`. It is shut down in order, so that the next can have its state.
#[track_caller]
fn in_machine<T>(launch: Launch, work: impl FnOnce(&Machine) -> T) -> T {
    let machine = launch.boot();
    let result = work(&machine);
    machine.shut_down().ok();
    result
}

fn current_key(machine: &Machine) -> String {
    let program = ["tests/keys/current_key.app", "tests/enclaves/peer.enclave"];
    machine.start(program.map(built)).wait().ok()
}

fn save_certificates(machine: &Machine, file: &Path) {
    let report = "/sys/kernel/config/tsm/report/certificates";
    let ask = format!("mkdir {report} && cd {report} && head -c 64 /dev/zero >inblob");
    let read = format!("echo 1 >privlevel && cat auxblob >{}", quote(file));
    machine.sh(&format!("{ask} && {read}")).ok();
}

fn sealed_data_follows_the_chip_the_firmware_and_the_signer(_: &mut ()) {
    let folder = folder();
    let holder = Holder::new(folder.path());
    let altered = alter_firmware(folder.path());
    let (built_value, altered_value) = (measurement(&firmware()), measurement(&altered));
    let as_built = format!("measurement={built_value}");
    let same_chip = || Machine::launch().option("--state", holder.path("state"));

    let port = free_port();
    let first = same_chip().args(["--sim", "throttle=1"]);
    let first = first.option("--publish", format!("{port}:{}", holder::PORT));
    let first_key = in_machine(first, |machine| {
        let receiver = holder.receive(machine, "sealed");
        let server = holder.server(port, &[&as_built]);
        Command::new(&server[0]).args(&server[1..]).run().ok();
        receiver.wait().ok();
        save_certificates(machine, &holder.path("certificates"));
        current_key(machine)
    });

    in_machine(same_chip().args(LATER_TCB), |machine| {
        only_the_signers_later_enclaves_open_it(&holder, machine);
        // gramineproject/gramine#855.
        assert_eq!(current_key(machine), first_key, "the update changed it");
    });

    let another_chip = Machine::launch().args(["--sim", "certificates=oversized"]);
    in_machine(another_chip, |machine| {
        // edgelesssys/ego#166.
        let signed = holder.sign(machine, "holder", "sealed");
        assert_refused(&signed, "SGX_INVALID_CPUSVN");
        // coconut-svsm/svsm#69: the quote comes, without the table that the host says is too large.
        assert_refused(&holder.provision(machine, "none", &[&as_built]), "VCEK");
    });

    // As on a real chip, which cannot derive from the measurement that the folder records.
    let upgraded = || same_chip().option("--igvm", &altered);
    let real_chip = upgraded().option("--sim", format!("key-measurement={altered_value}"));
    let output = real_chip.run(["true"]);
    assert_refused(&output, &format!("stored under the firmware {built_value}"));
    assert_refused(&output, "launch that firmware");

    // confidential-containers/trustee#456: the host has no certificates, and the operator does.
    let poor_host = "--sim certificates=empty --sim throttle=5 --sim dropped-requests=3";
    in_machine(upgraded().args(poor_host.split(' ')), |machine| {
        holder.assert_opens(machine, "holder", "sealed");
        let certificates = format!("certs={}", holder.path("certificates").display());
        let server = holder.provision(machine, "none", &[&certificates, &as_built]);
        assert_refused(&server, "secret stays here");
        let as_altered = format!("measurement={altered_value}");
        let server = holder.provision(machine, "its-own", &[&certificates, &as_altered]);
        server.ok();
        holder.assert_opens(machine, "holder", "its-own");
    });
}

fn only_the_signers_later_enclaves_open_it(holder: &Holder, machine: &Machine) {
    holder.assert_opens(machine, "holder", "sealed");
    holder.assert_opens(machine, "newer", "sealed");
    let sign = |enclave, sealed| holder.sign(machine, enclave, sealed);
    assert_refused(&sign("older", "sealed"), "SGX_INVALID_ISVSVN");
    for other in ["other-signer", "debug", "other-product"] {
        assert_refused(&sign(other, "sealed"), "wrong key");
    }
    holder.reseal(machine, "newer", "sealed", "resealed");
    assert_refused(&sign("holder", "resealed"), "SGX_INVALID_ISVSVN");
}

/// Signs `SVN.id` for a firmware with the key `id.pem`, and gives that key's digest.
fn sign_id_block(folder: &Path, firmware: &Path, svn: &str) -> String {
    let mut measure = nestedsgx();
    measure.args(["measure", "--json", "--key", "id.pem", "--guest-svn", svn]);
    measure
        .args(["--id-block", &format!("{svn}.id")])
        .arg(firmware);
    let signed: Value = measure.current_dir(folder).run().json();
    signed["id_key"].as_str().unwrap().into()
}

/// With virtee/snpguest#156.
fn sealed_data_outlives_a_signed_upgrade_a_tcb_update_and_a_new_policy(_: &mut ()) {
    let policies = policies();
    let folder = policies.path("");
    let (holder, altered) = (Holder::new(&folder), alter_firmware(&folder));
    let key = holder.path("id.pem");
    nestedsgx().args(["policy", "keygen"]).arg(key).run().ok();
    let id_key = format!("id-key={}", sign_id_block(&folder, &firmware(), "1"));
    sign_id_block(&folder, &altered, "2");
    let release = |number: u32| {
        Machine::launch()
            .option("--state", holder.path("state"))
            .option("--policy", holder.path(&format!("{number}.policy")))
            .option("--id-block", holder.path(&format!("{number}.id")))
    };
    let (old, new) = (release(1), release(2).option("--igvm", &altered));

    in_machine(old.clone(), |machine| {
        let owner = format!("owner={}", policies.owner());
        let measured = format!("measurement={}", measurement(&firmware()));
        // Whoever holds the ID key can read what is sealed, so the measurement is not enough.
        let server = holder.provision(machine, "none", &[&owner, &measured]);
        assert_refused(&server, "secret stays here");
        let expectations = [&owner, &id_key, &measured, "min-policy=1"];
        holder.provision(machine, "first", &expectations).ok();
    });

    let unsigned = old.clone().option("--igvm", &altered);
    assert_refused(&unsigned.run(["true"]), "BAD_MEASUREMENT");

    let upgraded = new.clone().args(LATER_TCB).args(["--advance-cpusvn"]);
    in_machine(upgraded, |machine| {
        holder.assert_opens(machine, "holder", "first");
        holder.reseal(machine, "holder", "first", "second");
        holder.assert_opens(machine, "holder", "second");
    });
    assert_ne!(holder.cpusvn("first"), holder.cpusvn("second"));

    // First the TCB alone goes back, then the firmware alone.
    assert_refused(&new.run(["true"]), "later TCB or firmware");
    assert_refused(&old.args(LATER_TCB).run(["true"]), "later TCB or firmware");
}

fn files_that_are_no_policy_or_id_block_are_refused_before_the_boot(_: &mut ()) {
    let policies = policies();
    let [policy, unsigned, cut] = ["1.policy", "new.toml", "cut"].map(|it| policies.path(it));
    fs::write(&unsigned, nestedsgx().args(["policy", "new"]).run().ok()).unwrap();
    let bytes = fs::read(&policy).unwrap();
    fs::write(&cut, &bytes[..bytes.len() - 1]).unwrap();
    for (option, value, cause) in [
        ("--policy", unsigned, "policy sign"),
        ("--policy", cut, "cut short"),
        ("--policy", "/dev/zero".into(), "too large"),
        ("--id-block", policy, "4192 bytes"),
        ("--cpusvn", "01".into(), "32 hex digits"),
        ("--sim", "tcb=1".into(), "BOOTLOADER.TEE"),
    ] {
        let launch = Machine::launch().option(option, value);
        assert_refused(&launch.run(["true"]), cause);
    }
}
