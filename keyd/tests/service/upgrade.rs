//! What release 21e5c3b stored. That release wrote `fixtures/service-v1` on SoftHSM2.
//!
//! Its log enrols the machines with seeds 1 and 2 as a and b, and has the owner as its officer. It
//! has a backup and an escrow, whose hellos have version 1, a restore and a recovery after releases
//! to any machine, a migration, and one more such release of the backup, which is unused.

use std::fs;
use std::path::Path;

use nestedsgx_abi::protocol::migration::Hello;
use nestedsgx_keyd::protocol::Hex;
use serde::Deserialize;
use zerocopy::{FromBytes, FromZeros};

use crate::assert_refused;
use crate::machine::{Machine, Stored};
use crate::rig::Rig;

#[derive(Deserialize)]
struct File {
    hello: Hex,
    key: String,
    share: Hex,
}

/// Today's service on that token and log, and the backup and the escrow.
fn upgraded() -> (Rig, [Stored; 2]) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/service-v1");
    let mut rig = Rig::blank();
    let token = rig.path("tokens/old");
    fs::create_dir(&token).unwrap();
    for entry in fs::read_dir(fixture.join("token")).unwrap().flatten() {
        fs::copy(entry.path(), token.join(entry.file_name())).unwrap();
    }
    for (from, to) in [
        ("audit.log", "log"),
        ("keyd.pub", "keyd.pub"),
        ("c.enrolment", "c"),
    ] {
        fs::copy(fixture.join(from), rig.path(to)).unwrap();
    }
    rig.start().unwrap();
    let files: [File; 2] =
        serde_json::from_slice(&fs::read(fixture.join("stored.json")).unwrap()).unwrap();
    let stored = files.map(|file| {
        let stored = Stored {
            hello: Hello::read_from_bytes(&file.hello.0).unwrap(),
            log: None,
            share: file.share.0.try_into().unwrap(),
        };
        assert_eq!((stored.key(), stored.hello.version), (file.key, 1));
        stored
    });
    (rig, stored)
}

#[test]
fn a_token_a_log_enrolments_and_backups_of_the_first_release_go_on() {
    let (rig, files) = upgraded();
    let [a, b, c] = [1, 2, 3].map(Machine::from_seed);
    assert_eq!(rig.count("granted"), 5);
    assert_refused(rig.share_for(&b.opens(&files[0])), "names no machine");
    rig.order("enrol c c --officer owner.pem").unwrap();
    for stored in &files {
        rig.order(&format!(
            "release {} --to c --officer owner.pem",
            stored.key()
        ))
        .unwrap();
        assert_eq!(rig.share_for(&c.opens(stored)), Ok(stored.share));
    }
    rig.share(&a.sends_to(&b)).unwrap();
    assert_eq!(rig.count("granted"), 8);
}

#[test]
fn after_a_loss_a_backup_of_the_first_release_opens_only_with_a_release() {
    let (mut rig, files) = upgraded();
    let [a, b] = [1, 2].map(Machine::from_seed);
    rig.lose_log(&[&a, &b]);
    for stored in &files {
        let again = rig.share_for(&b.session(stored.hello, Hello::new_zeroed()));
        assert_ne!(again, Ok(stored.share));
        assert_refused(rig.share_for(&b.opens(stored)), "no unused release");
        rig.order(&format!("release {} --to b", stored.key()))
            .unwrap();
        assert_eq!(rig.share_for(&b.opens(stored)), Ok(stored.share));
    }
}
