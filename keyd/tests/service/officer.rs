//! What needs the officer.

use nestedsgx_abi::protocol::migration::role;
use nestedsgx_keyd::protocol::{Request, SignedOrder};
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::rig::{Rig, TOKEN};
use crate::{assert_refused, race};

const UNRELEASED: &str = "no unused release";

#[test]
fn each_restore_and_recovery_needs_a_release_also_across_a_kill() {
    let (mut rig, [a, b]) = Rig::with_machines();
    for role in [role::BACKUP, role::ESCROW] {
        let stored = rig.store(&a.stores(role));
        let share = stored.share;
        let (first, second) = (b.opens(&stored), b.opens(&stored));
        let release = format!("release {} --to b", stored.key());
        assert_refused(rig.share_for(&first), &release);

        // Releases do not add up.
        rig.order(&release).unwrap();
        rig.order(&release).unwrap();
        rig.kill_and_start();
        assert_refused(
            rig.share_for(&Machine::new().opens(&stored)),
            "not enrolled",
        );
        assert_eq!(rig.share_for(&first), Ok(share));
        rig.kill_and_start();
        assert_refused(rig.share_for(&second), UNRELEASED);

        // A lost answer costs no release.
        rig.order(&release).unwrap();
        assert_eq!(rig.share_for(&first), Ok(share));
        assert_eq!(rig.share_for(&second), Ok(share));
    }
}

#[test]
fn of_ten_restores_that_race_for_a_release_one_gets_it() {
    let (rig, [a, b]) = Rig::with_machines();
    let backup = rig.store(&a.stores(role::BACKUP));
    rig.order(&format!("release {} --to b", backup.key()))
        .unwrap();
    let outcomes = race(&[(); 10].map(|()| b.opens(&backup)), |one| {
        rig.share_for(one)
    });
    let (won, lost): (Vec<_>, _) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    lost.into_iter()
        .for_each(|outcome| assert_refused(outcome, UNRELEASED));
}

#[test]
fn a_release_is_of_one_stored_key_and_one_machine_and_can_be_withdrawn() {
    let (rig, [a, b]) = Rig::with_machines();
    let (backup, other, pair) = (
        a.stores(role::BACKUP),
        a.stores(role::BACKUP),
        a.sends_to(&b),
    );
    let release = format!("release {}", backup.key(&rig.log()).to_uppercase());
    assert_refused(
        rig.order(&format!("{release} --to b")),
        "no backup or escrow",
    );
    rig.share(&pair).unwrap();
    assert_refused(
        rig.order(&format!("release {} --to b", pair[0].key(&rig.log()))),
        "a migration's key",
    );
    let (backup, other) = (rig.store(&backup), rig.store(&other));

    let nameless = rig.command(&format!("keyd {release}")).output().unwrap();
    assert_eq!(nameless.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&nameless.stderr).contains("--to <NAME>"));
    assert_refused(
        rig.order(&format!("{release} --to c")),
        "no machine is enrolled as c",
    );
    rig.order(&format!("{release} --to b")).unwrap();
    assert_refused(rig.share_for(&a.opens(&backup)), "released only to b");
    assert_refused(rig.share_for(&b.opens(&other)), UNRELEASED);
    let status: Value = serde_json::from_str(&rig.order("status --json").unwrap()).unwrap();
    assert_eq!(status["releases"][0]["key"], backup.key());
    assert_eq!(
        (&status["policy"], &status["machines"][1]["name"]),
        (&json!(1), &json!("b"))
    );
    rig.order(&format!("{release} --withdraw")).unwrap();
    assert_refused(rig.share_for(&b.opens(&backup)), UNRELEASED);
}

#[test]
fn a_release_does_not_pass_to_the_next_machine_of_that_name() {
    let (rig, [a, _]) = Rig::with_machines();
    let (backup, successor) = (rig.store(&a.stores(role::BACKUP)), Machine::new());
    let release = format!("release {} --to b", backup.key());
    rig.order(&release).unwrap();
    rig.order("revoke b").unwrap();
    rig.enrol("b", &successor).unwrap();
    assert_refused(
        rig.share_for(&successor.opens(&backup)),
        "an earlier machine called b",
    );
    rig.order(&release).unwrap();
    assert_eq!(rig.share_for(&successor.opens(&backup)), Ok(backup.share));
}

#[test]
fn only_the_officer_gives_orders_and_each_works_once() {
    let (rig, [a, b]) = Rig::with_machines();
    let backup = rig.store(&a.stores(role::BACKUP));
    let release = format!("release {} --to b", backup.key());
    let as_agent = "--cert agent.crt --key agent.key";
    for words in [
        format!("{release} {as_agent}"),
        format!("{release} --officer keyd.key"),
        format!("revoke a {as_agent}"),
    ] {
        assert_refused(rig.order(&words), "not signed by the officer");
    }

    // Whoever can read the log has the officer's signature.
    rig.order(&release).unwrap();
    let signed: SignedOrder = serde_json::from_value(rig.events().pop().unwrap()).unwrap();
    rig.share_for(&b.opens(&backup)).unwrap();
    let again = rig.client().ask::<()>(&Request::Order(signed, None));
    assert_refused(again.map_err(|error| error.to_string()), "a repeat");

    rig.order(&release).unwrap();
    rig.order("appoint agent.key").unwrap();
    assert_refused(rig.share_for(&b.opens(&backup)), UNRELEASED);
    assert_refused(rig.order(&release), "not signed by the officer");
    rig.order(&format!("{release} --officer agent.key"))
        .unwrap();
}

#[test]
fn a_machine_has_one_plain_name() {
    let (rig, [a]) = Rig::with_machines();
    assert_refused(rig.enrol("b", &a), "enrolled already, as a");
    assert_refused(rig.enrol("a", &Machine::new()), "revoke it first");
    assert_refused(
        rig.enrol("b\n9\u{1b}[2J", &Machine::new()),
        "letters, digits",
    );
    assert!(
        rig.run(&format!("audit log {TOKEN}"))
            .unwrap()
            .contains("as b?9?[2J: ")
    );
    assert_refused(rig.order("revoke b"), "no machine is enrolled as b");

    let file = rig.read("enrolment");
    rig.write(
        "saved",
        format!("\u{feff}{}\r\n\r\n", file.replace('\n', "\r\n")),
    );
    let fingerprint = rig.order("enrol b saved").unwrap();
    rig.write("altered", file.replace(fingerprint.trim(), &"0".repeat(64)));
    assert_refused(rig.order("enrol c altered"), "was altered");
    assert_refused(rig.order("enrol c policy.toml"), "keyd enrolment");
}
