//! What commit 21e5c3b stored still opens. `tests/fixtures/v1/README.md` describes the files.

use nestedsgx_rig::{Cases, KeyService, Machine, Run, Suite, cases};
use nestedsgx_rig::{built, folder, free_port, nestedsgx, quote, root};
use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

const FIRMWARE: &str = "39ea76e61826cb4131650cfbb7b112455b46339155925111e3b3c079945238ca\
                        4d600f3f3d9fc871a71679fea8f81239";
const SIGN: &str = "measure --id-block next.id --key id-key.pem --family-id 01 --image-id 02";

pub fn suite() -> Box<dyn Cases> {
    let suite = Suite::new("command::version_1", || ()).cases(cases![
        one_state_folder_gives_the_keys_of_each_way_that_it_was_run,
        keys_under_an_id_block_outlive_the_upgrade,
        a_keyring_gives_the_keys_that_came_with_a_migration,
        an_escrow_gives_its_keys_on_another_chip,
        a_quote_verifies_and_a_policy_is_shown,
    ]);
    suite.boxed()
}

/// A copy of the fixtures.
struct Stored(TempDir);

impl Stored {
    fn new() -> Self {
        let copy = folder();
        let mut cp = Command::new("cp");
        cp.arg("-RT").arg(root().join("tests/fixtures/v1"));
        cp.arg(copy.path()).run().ok();
        Self(copy)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `nestedsgx` on the host, in the copy or a folder of it.
    fn command(&self, folder: &str, words: &str) -> Command {
        let mut command = nestedsgx();
        command
            .args(words.split(' '))
            .current_dir(self.path(folder));
        command.env("SOFTHSM2_CONF", "softhsm2.conf");
        command
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        self.command("", words).arg("--json").run().json()
    }

    /// Boots a machine with these options, in which `./` stands for the copy.
    #[track_caller]
    fn boot(&self, options: &str) -> Machine {
        let place = |word: &str| match word.strip_prefix("./") {
            Some(name) => self.path(name),
            None => word.into(),
        };
        let options = options.split(' ').map(place);
        Machine::launch().args(options).boot()
    }

    /// Runs a line of shell in a machine, in the copy.
    #[track_caller]
    fn sh(&self, machine: &Machine, line: &str) -> String {
        let folder = quote(self.0.path());
        machine.sh(&format!("cd {folder} && {line}")).ok()
    }

    /// Requires that the witness gets what is in `NAME.keys`, and shuts the machine down.
    #[track_caller]
    fn assert_keys(&self, name: &str, machine: Machine) {
        let witness = quote(built("tests/fixtures/witness.app"));
        let ask = format!("{witness} witness.enclave keys <{name}.keys");
        let recorded = fs::read_to_string(self.path(&format!("{name}.keys"))).unwrap();
        assert_eq!(self.sh(&machine, &ask), recorded.trim_end());
        machine.shut_down().ok();
    }
}

fn one_state_folder_gives_the_keys_of_each_way_that_it_was_run(_: &mut ()) {
    let stored = Stored::new();
    for (name, options) in [
        ("plain-zero", format!(" --cpusvn {}", "0".repeat(32))),
        ("plain", String::new()),
        ("plain-owned", " --policy ./policy".into()),
    ] {
        let options = format!("--state ./plain --sim tcb=4.0.25.219{options}");
        stored.assert_keys(name, stored.boot(&options));
    }
}

fn keys_under_an_id_block_outlive_the_upgrade(_: &mut ()) {
    let stored = Stored::new();
    stored.json(&format!("{SIGN} --guest-svn 2"));
    let options = "--state ./signed --policy ./policy --id-block ./next.id";
    stored.assert_keys("signed", stored.boot(options));
}

fn a_keyring_gives_the_keys_that_came_with_a_migration(_: &mut ()) {
    let stored = Stored::new();
    let machine = stored.boot("--state ./destination --policy ./policy");
    stored.sh(&machine, "mkdir keys && cp keyring keys");
    stored.sh(&machine, "nestedsgx policy load policy --state keys");
    stored.assert_keys("destination", machine);
}

/// The service is the stored one too, with its token, log and certificates.
fn an_escrow_gives_its_keys_on_another_chip(_: &mut ()) {
    let stored = Stored::new();
    stored.json(&format!("{SIGN} --guest-svn 1"));
    let address = format!("127.0.0.1:{}", free_port());
    let module = KeyService::SOFTHSM;
    let token = format!("--module {module} --token nestedsgx --pin-file pin");
    let serve = format!(
        "keyd serve --listen {address} --log audit.log --cert host.crt --key host.key \
         --ca clients.crt {token}"
    );
    let service = stored.command("service", &serve).start();
    service.await_output("listening");
    let officer = |words: &str| {
        let words = format!("keyd {words} --key-service {address} --ca ca.crt");
        stored.command("service", &words).run().ok();
    };

    let options = format!("--policy ./service/policy --id-block ./next.id --reach {address}");
    let machine = stored.boot(&options);
    stored.sh(&machine, "nestedsgx keyd enrolment >service/enrolment");
    officer("enrol heir enrolment");
    let shown = stored.json("restore --show escrow");
    let key = shown["key"].as_str().unwrap();
    officer(&format!("release {key} --to heir"));
    let tls = "--ca service/ca.crt --cert service/host.crt --key service/host.key";
    let restore = format!("nestedsgx restore escrow --key-service {address} {tls}");
    stored.sh(&machine, &restore);
    stored.assert_keys("escrow", machine);

    let audit = format!("audit audit.log {token}");
    let log = stored.command("service", &audit).run().ok();
    let is_the_grant = |line: &str| line.contains("granted") && line.contains(" on heir");
    assert!(log.lines().any(is_the_grant));
}

fn a_quote_verifies_and_a_policy_is_shown(_: &mut ()) {
    let stored = Stored::new();
    let policy = stored.json("policy show policy");
    assert_eq!(policy["measurements"][0], FIRMWARE);
    assert_eq!(policy["platforms"][0]["product"], "Simulated");
    let owner = stored.command("", "policy owner owner.pem").run().ok();
    assert_eq!(policy["owner"], owner);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let id_key = text(&stored.json(&format!("{SIGN} --guest-svn 1"))["id_key"]);
    let enclave = text(&stored.json("measure witness.enclave")["mrenclave"]);
    let verdict = stored.json(&format!(
        "verify quote --allow-simulated --measurement {FIRMWARE} --id-key {id_key} \
         --mrenclave {enclave} --owner {owner}"
    ));
    assert_eq!(verdict["verified"], true);
}
