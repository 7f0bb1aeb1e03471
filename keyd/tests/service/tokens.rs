//! Other tokens than SoftHSM2, keys that were not made in the token, and lost sessions.

use std::process::Command;
use std::time::Duration;

use nestedsgx_abi::protocol::migration::role;

use crate::machine::Machine;
use crate::rig::{INIT, Rig, TOKEN};
use crate::{assert_refused, race};

/// Takes a blank token through all that the service asks of one.
fn serves(mut rig: Rig) -> Rig {
    let [a, b] = rig.set_up();
    let backup = rig.store(&a.stores(role::BACKUP));
    let pairs = [(); 4].map(|()| a.sends_to(&b));
    let shares = race(&pairs, |pair| rig.share(pair).unwrap());
    rig.write("cut", rig.read("log"));
    rig.kill_and_start();
    assert_eq!(rig.share(&pairs[0]), Ok(shares[0]));
    assert_eq!(rig.count("granted"), 6);
    assert_refused(rig.run(&format!("audit cut {TOKEN}")), "the log is cut");
    assert_refused(rig.launch("cut"), "the log is cut");

    rig.lose_log(&[&a]);
    rig.order(&format!("release {} --to a", backup.key()))
        .unwrap();
    assert_eq!(rig.share_for(&a.opens(&backup)), Ok(backup.share));
    assert!(rig.events()[0]["follows"].is_string());
    rig
}

/// How many data objects and secret keys the token holds.
fn objects(rig: &Rig) -> [usize; 2] {
    let listing = rig.pkcs11_tool(&["--list-objects"]);
    ["Data object", "Secret Key Object"].map(|kind| listing.matches(kind).count())
}

#[test]
fn the_service_asks_only_for_what_a_yubihsm_gives() {
    let rig = Rig::on("strict_token.so", &[("TOKEN_KIND", "yubihsm")]);
    assert_eq!(objects(&serves(rig)), [1, 1]);
}

#[test]
fn the_service_asks_only_for_what_cloudhsm_gives() {
    let rig = Rig::on("strict_token.so", &[("TOKEN_KIND", "cloudhsm")]);
    assert_eq!(objects(&serves(rig)), [0, 2]);
}

#[test]
fn the_head_is_never_an_object_that_can_be_replaced_without_the_pin() {
    let kind = [("TOKEN_KIND", "yubihsm"), ("TOKEN_SEARCHES_PRIVATE", "1")];
    assert_eq!(objects(&serves(Rig::on("strict_token.so", &kind))), [0, 2]);
}

fn on_nss(environment: &[(&'static str, &'static str)]) -> Rig {
    let rig = Rig::on("nss_token.so", environment);
    std::fs::create_dir(rig.path("nss")).unwrap();
    let mut certutil = Command::new("certutil");
    certutil
        .args(["-N", "-d", "sql:nss", "-f", "pin"])
        .current_dir(rig.path("."));
    assert!(certutil.status().unwrap().success());
    rig
}

#[test]
fn the_service_runs_on_nss() {
    serves(on_nss(&[]));
}

#[test]
fn a_token_that_does_not_say_that_it_made_the_keys_is_refused() {
    let rig = on_nss(&[("NSS_UNCHANGED", "1")]);
    assert_refused(rig.run(&format!("{INIT} {TOKEN}")), "CKA_LOCAL");
}

#[test]
fn a_key_that_was_imported_or_can_be_read_is_refused_and_not_replaced() {
    let label = ["--label", "nestedsgx-keyd shares"];
    let (mut rig, []) = Rig::with_machines();
    rig.kill();
    rig.write("known", [7; 32]);
    for (words, cause) in [
        (
            "--write-object known --type secrkey --key-type AES:32",
            "CKA_LOCAL",
        ),
        (
            "--keygen --key-type AES:32 --extractable",
            "CKA_NEVER_EXTRACTABLE",
        ),
    ] {
        rig.pkcs11_tool(&[&["--delete-object", "--type", "secrkey"][..], &label].concat());
        let words = words.split(' ').chain(["--sensitive", "--private"]);
        rig.pkcs11_tool(&words.chain(label).collect::<Vec<_>>());
        assert_refused(rig.start(), cause);
        assert_refused(rig.run(&format!("{INIT} {TOKEN}")), cause);
        assert_eq!(objects(&rig), [1, 1]);
    }
}

#[test]
fn a_session_that_is_lost_at_any_call_costs_no_request() {
    let (rig, [a, b]) = Rig::with_machines();
    let calls = [
        "SignInit",
        "Sign",
        "CreateObject",
        "FindObjectsInit",
        "FindObjects",
        "DestroyObject",
    ];
    for call in calls {
        for fault in ["lose-before", "lose-after"].map(|when| format!("{when}-C_{call}")) {
            let pair = a.sends_to(&b);
            rig.write(&fault, "");
            let share = rig.share(&pair).expect(&fault);
            assert!(!rig.path(&fault).exists(), "{fault} did not happen");
            assert_eq!(rig.share(&pair), Ok(share));
        }
    }
    assert_eq!((rig.count("granted"), rig.count("started")), (24, 1));
    assert_eq!(objects(&rig), [1, 1]);
}

/// Asks for several shares at once, while the token loses its sessions.
fn race_with_a_loss(rig: &Rig, a: &Machine, b: &Machine) -> Vec<Result<[u8; 32], String>> {
    let pairs = [(); 6].map(|()| a.sends_to(b));
    rig.write("lose-before-C_Sign", "");
    race(&pairs, |pair| rig.share(pair))
}

#[test]
fn requests_wait_for_a_token_that_is_away() {
    let (rig, [a, b]) = Rig::with_machines();
    rig.write("fail-C_Login", "");
    rig.write("logins", "");
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| race_with_a_loss(&rig, &a, &b));
        while rig.read("logins").len() < 2 && !asking.is_finished() {
            std::thread::sleep(Duration::from_millis(10));
        }
        rig.remove("fail-C_Login");
        for outcome in asking.join().unwrap() {
            outcome.unwrap();
        }
    });
    assert!(rig.read("logins").len() > 2);
    assert_eq!((rig.count("granted"), rig.count("started")), (6, 1));
}

#[test]
fn a_new_login_must_find_the_same_key() {
    let (mut rig, [a, b]) = Rig::with_machines();
    for kind in ["privkey", "pubkey"] {
        rig.pkcs11_tool(&[
            "--delete-object",
            "--type",
            kind,
            "--label",
            "nestedsgx-keyd signing",
        ]);
    }
    assert_refused(rig.run(&format!("{INIT} {TOKEN}")), "set up already");
    rig.write("lose-before-C_SignInit", "");
    assert_refused(rig.share(&a.sends_to(&b)), "cannot reach");
    assert_eq!(rig.await_end().code(), Some(1));
    assert!(
        rig.read("log.stderr")
            .contains("another token has taken its place")
    );
}

#[test]
fn a_pin_that_has_changed_is_tried_once() {
    let (mut rig, [a, b]) = Rig::with_machines();
    rig.pkcs11_tool(&["--change-pin", "--new-pin", "another-pin"]);
    rig.write("logins", "");
    for outcome in race_with_a_loss(&rig, &a, &b) {
        assert_refused(outcome, "cannot reach");
    }
    assert_eq!(rig.await_end().code(), Some(1));
    assert_eq!(rig.read("logins").len(), 1);
}
