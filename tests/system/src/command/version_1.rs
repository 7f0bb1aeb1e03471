//! What commit 21e5c3b stored still opens. tests/fixtures/v1/README.md describes the files.

use std::fs;
use std::process::Command;

use crate::run::shell;
use nestedsgx_rig::{Cases, Run, Suite, cases, nestedsgx, root};
use serde_json::Value;
use tempfile::TempDir;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        one_state_folder_gives_the_keys_of_each_way_that_it_was_run,
        keys_under_an_id_block_outlive_the_upgrade,
        a_keyring_gives_the_keys_that_came_with_a_migration,
        an_escrow_gives_its_keys_on_another_chip,
        a_quote_verifies_and_a_policy_is_shown,
    ];
    Suite::new("command::version_1", || ()).cases(cases).boxed()
}

const FIRMWARE: &str = "39ea76e61826cb4131650cfbb7b112455b46339155925111e3b3c079945238ca\
                        4d600f3f3d9fc871a71679fea8f81239";
const PLAIN: &str = "--state plain --sim tcb=4.0.25.219";
const SIGN: &str = "measure --id-block next.id --key id-key.pem --family-id 01 --image-id 02";

/// A copy of the fixtures.
struct Stored(TempDir);

impl Stored {
    fn new() -> Self {
        let copy = tempfile::tempdir().unwrap();
        let mut cp = Command::new("cp");
        cp.arg("-RT").arg(root().join("tests/fixtures/v1"));
        cp.arg(copy.path()).run().ok();
        Self(copy)
    }

    #[track_caller]
    fn command(&self, words: &str) -> String {
        let mut command = nestedsgx();
        command.args(words.split(' ')).current_dir(&self.0);
        command.run().ok()
    }

    /// Boots a machine and runs `prelude`. The witness must then get what is in `NAME.keys`.
    #[track_caller]
    fn assert_keys(&self, name: &str, options: &str, prelude: &str) {
        let script = format!(
            r#"(set -e; {prelude}
            ) >&2 || exit; "$0" witness.enclave keys <{name}.keys"#
        );
        let mut guest = shell(&options.split(' ').collect::<Vec<_>>(), &script);
        guest.arg(root().join("build/tests/fixtures/witness.app"));
        let keys = guest.current_dir(&self.0).run().ok();
        let recorded = fs::read_to_string(self.0.path().join(format!("{name}.keys"))).unwrap();
        assert!(
            keys == recorded.trim_end(),
            "{name} gave\n{keys}and not\n{recorded}"
        );
    }
}

fn one_state_folder_gives_the_keys_of_each_way_that_it_was_run(_: &mut ()) {
    let stored = Stored::new();
    let zeros = "0".repeat(32);
    stored.assert_keys("plain-zero", &format!("{PLAIN} --cpusvn {zeros}"), "true");
    stored.assert_keys("plain", PLAIN, "true");
    stored.assert_keys("plain-owned", &format!("{PLAIN} --policy policy"), "true");
}

fn keys_under_an_id_block_outlive_the_upgrade(_: &mut ()) {
    let stored = Stored::new();
    stored.command(&format!("{SIGN} --guest-svn 2"));
    let options = "--state signed --policy policy --id-block next.id";
    stored.assert_keys("signed", options, "true");
}

fn a_keyring_gives_the_keys_that_came_with_a_migration(_: &mut ()) {
    let prelude = "mkdir keys; cp keyring keys; nestedsgx policy load policy --state keys";
    Stored::new().assert_keys(
        "destination",
        "--state destination --policy policy",
        prelude,
    );
}

fn an_escrow_gives_its_keys_on_another_chip(_: &mut ()) {
    let stored = Stored::new();
    stored.command(&format!("{SIGN} --guest-svn 1"));
    let shown: Value =
        serde_json::from_str(&stored.command("restore --show --json escrow")).unwrap();
    let key = shown["key"].as_str().unwrap();
    let prelude = format!(
        r#". ./service.sh
        nestedsgx keyd enrolment >/run/enrolment
        officer enrol heir /run/enrolment
        officer release {key} --to heir
        machine restore ../escrow
        nestedsgx audit audit.log $token | grep 'granted.* on heir'"#
    );
    stored.assert_keys(
        "escrow",
        "--policy service/policy --id-block next.id",
        &prelude,
    );
}

fn a_quote_verifies_and_a_policy_is_shown(_: &mut ()) {
    let stored = Stored::new();
    let json = |words: &str| serde_json::from_str::<Value>(&stored.command(words)).unwrap();
    let policy = json("policy show --json policy");
    assert_eq!(policy["measurements"][0], FIRMWARE);
    assert_eq!(policy["platforms"][0]["product"], "Simulated");
    let owner = stored.command("policy owner owner.pem");
    assert_eq!(policy["owner"], owner.trim());
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let id_key = text(&json(&format!("{SIGN} --guest-svn 1 --json"))["id_key"]);
    let enclave = text(&json("measure --json witness.enclave")["mrenclave"]);
    stored.command(&format!(
        "verify quote --allow-simulated --measurement {FIRMWARE} --id-key {id_key} \
         --mrenclave {enclave} --owner {}",
        owner.trim()
    ));
}
