//! What a new log gives, and withholds, after the old one was lost.

use nestedsgx_abi::protocol::migration::{Hello, role};
use zerocopy::FromZeros;

use crate::assert_refused;
use crate::log::head;
use crate::machine::Stored;
use crate::rig::{INIT, Rig, TOKEN};

const UNRELEASED: &str = "no unused release";

#[test]
fn backups_outlive_lost_logs_and_each_new_log_says_so() {
    let (mut rig, [a, b]) = Rig::with_machines();
    let mut files = Vec::new();
    for role in [role::BACKUP, role::ESCROW] {
        files.push(rig.store(&a.stores(role)));
        rig.kill();
        let before = rig.run(&format!("audit log {TOKEN}")).unwrap();
        rig.remove("log");
        assert_refused(rig.start(), "cannot open the log");
        assert_refused(rig.run(&format!("{INIT} {TOKEN}")), "--after-loss");
        rig.write("log", "");
        rig.lose_log(&[&a, &b]);
        assert_eq!(rig.events()[0]["follows"], head(&before));
    }
    for stored in &files {
        assert_refused(rig.share_for(&b.opens(stored)), UNRELEASED);
        rig.order(&format!("release {} --to b", stored.key()))
            .unwrap();
        assert_eq!(rig.share_for(&b.opens(stored)), Ok(stored.share));
    }
}

#[test]
fn backups_outlive_a_token_that_kept_only_its_keys() {
    let (mut rig, [a]) = Rig::with_machines();
    let backup = rig.store(&a.stores(role::BACKUP));
    rig.kill();
    rig.pkcs11_tool(&[
        "--delete-object",
        "--type",
        "data",
        "--label",
        "nestedsgx-keyd head",
    ]);
    assert_refused(rig.start(), "--after-loss");
    rig.lose_log(&[&a]);
    assert!(
        rig.run(&format!("audit log {TOKEN}"))
            .unwrap()
            .contains("AFTER THE LOSS")
    );
    rig.order(&format!("release {} --to a", backup.key()))
        .unwrap();
    assert_eq!(rig.share_for(&a.opens(&backup)), Ok(backup.share));
}

#[test]
fn an_old_hello_gets_no_old_share_and_does_not_spoil_its_backup() {
    for role in [role::BACKUP, role::ESCROW] {
        let (mut rig, [a, b]) = Rig::with_machines();
        let original = a.stores(role);
        let stored = rig.store(&original);
        let release = format!("release {} --to b", stored.key());
        let restore = b.opens(&stored);
        rig.order(&release).unwrap();
        rig.share_for(&restore).unwrap();
        rig.order(&release).unwrap();

        // The same session again, and then another machine with the hello from the file.
        for mut again in [original, b.session(stored.hello, Hello::new_zeroed())] {
            rig.lose_log(&[&a, &b]);
            again.made_under = stored.log.clone();
            let impostor = rig.store(&again);
            assert_ne!(impostor.share, stored.share);
            assert_refused(rig.share_for(&restore), UNRELEASED);

            // A release of either key opens only that one, also for one session.
            rig.order(&format!("release {} --to b", impostor.key()))
                .unwrap();
            let mut session = b.opens(&impostor);
            assert_eq!(rig.share_for(&session), Ok(impostor.share));
            session.made_under = stored.log.clone();
            assert_refused(rig.share_for(&session), UNRELEASED);
            rig.order(&release).unwrap();
            assert_refused(rig.share_for(&b.opens(&impostor)), UNRELEASED);
            assert_eq!(rig.share_for(&session), Ok(stored.share));
        }
    }
}

#[test]
fn nobody_gets_an_old_migrations_share() {
    let (mut rig, [a, b, c]) = Rig::with_machines();
    let pair = a.sends_to(&b);
    let (share, log) = (rig.share(&pair).unwrap(), rig.log());
    let (source, destination) = (pair[0].hello(), pair[1].hello());
    for mut again in [
        pair.clone(),
        [c.session(source, destination), pair[1].clone()],
        [pair[0].clone(), c.session(destination, source)],
    ] {
        rig.lose_log(&[&a, &b, &c]);
        again[0].made_under = Some(log.clone());
        assert_ne!(rig.share(&again).unwrap(), share);
    }

    // The new log cannot tell that this is no backup's key.
    let stored = Stored {
        hello: source,
        log: Some(log),
        share,
    };
    rig.order(&format!("release {} --to c", stored.key()))
        .unwrap();
    assert_refused(rig.share_for(&c.opens(&stored)), "another kind");
}
