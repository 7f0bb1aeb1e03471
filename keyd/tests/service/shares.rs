//! Who gets a share.

use nestedsgx_abi::protocol::migration::{Hello, role};
use nestedsgx_keyd::protocol::{Evidence, Request};
use zerocopy::FromZeros;

use crate::machine::Machine;
use crate::rig::Rig;
use crate::{assert_refused, race};

const SPENT: &str = "the key was given to another session";

#[test]
fn a_key_serves_one_pair_also_across_a_kill() {
    let (mut rig, [a, b, c]) = Rig::with_machines();
    let pair = a.sends_to(&b);
    let share = rig.share(&pair).unwrap();
    assert_ne!(rig.share(&a.sends_to(&b)), Ok(share));
    let grants = rig.grants(&pair).unwrap().grants;
    assert_eq!(pair[0].open(&grants[1], &rig.service_key()), None);

    let (source, destination) = (pair[0].hello(), pair[1].hello());
    let others = [
        a.pairs(source, &b),
        a.pairs(source, &c),
        [pair[0].clone(), c.session(destination, source)],
        [c.session(source, destination), pair[1].clone()],
    ];
    for _ in 0..2 {
        assert_eq!(rig.share(&pair), Ok(share));
        others
            .iter()
            .for_each(|other| assert_refused(rig.share(other), SPENT));
        rig.kill_and_start();
    }
    assert_eq!((rig.count("granted"), rig.count("refused")), (5, 8));
}

#[test]
fn of_ten_pairs_that_race_for_a_key_one_gets_it() {
    let (rig, [a, b]) = Rig::with_machines();
    let source = a.hello(role::SOURCE);
    let pairs = [(); 10].map(|()| a.pairs(source, &b));
    let (won, lost): (Vec<_>, _) =
        (race(&pairs, |pair| rig.share(pair)).into_iter()).partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    lost.into_iter()
        .for_each(|outcome| assert_refused(outcome, SPENT));
    assert_eq!((rig.count("granted"), rig.count("refused")), (1, 9));
}

#[test]
fn ten_migrations_at_once_get_ten_shares() {
    let (rig, [a, b]) = Rig::with_machines();
    let pairs = [(); 10].map(|()| a.sends_to(&b));
    let shares = race(&pairs, |pair| rig.share(pair).unwrap());
    assert_eq!(std::collections::HashSet::<_>::from_iter(shares).len(), 10);
    assert_eq!(rig.count("granted"), 10);
}

#[test]
fn an_end_that_attests_and_is_not_enrolled_is_refused() {
    let (rig, [a, b]) = Rig::with_machines();
    let unenrolled = Machine::new();
    let [source, destination, machine] = ["source", "destination", "machine"]
        .map(|who| format!("the {who} attests, but is not enrolled"));
    assert_refused(rig.share(&unenrolled.sends_to(&b)), &source);
    assert_refused(rig.share(&a.sends_to(&unenrolled)), &destination);
    assert_refused(rig.share_for(&unenrolled.stores(role::BACKUP)), &machine);

    // A refusal does not spend the key, and a revocation also ends a pair's right to ask again.
    let hello = a.hello(role::SOURCE);
    assert_refused(rig.share(&a.pairs(hello, &unenrolled)), &destination);
    let pair = a.pairs(hello, &b);
    rig.share(&pair).unwrap();
    rig.order("revoke b").unwrap();
    assert_refused(rig.share(&pair), &destination);
}

#[test]
fn an_enrolment_without_its_key_or_its_firmware_gets_nothing() {
    let (rig, [a, b]) = Rig::with_machines();
    let mut pretender = Machine::new();
    pretender.enrolment = b.enrolment;
    assert_refused(
        rig.share(&a.sends_to(&pretender)),
        "destination has not signed",
    );
    let altered = a.with_other_firmware();
    assert_refused(rig.share(&altered.sends_to(&b)), "source runs firmware");
    assert_refused(
        rig.enrol("c", &Machine::new().with_other_firmware()),
        "runs firmware",
    );
    let mut bare = a.stores(role::BACKUP);
    bare.evidence.certificates.0.clear();
    assert_refused(rig.share_for(&bare), "missing or wrongly signed");
}

#[test]
fn requests_that_do_not_fit_each_other_are_refused() {
    let (rig, [a, b]) = Rig::with_machines();
    let ([source, destination], [_, other]) = (a.sends_to(&b), a.sends_to(&b));
    assert_refused(rig.share_for(&source), "both ends");
    assert_refused(rig.share(&[source.clone(), other]), "name each other");
    assert_refused(rig.share(&[destination, source.clone()]), "name each other");
    let restore = b.session(b.hello(role::RESTORE), source.hello());
    assert_refused(rig.share_for(&restore), "another kind");
    assert_refused(rig.share(&[]), "one monitor or two");
    let short = Request::Share(vec![Evidence::new(&[0; 9], &[])], None);
    assert_refused(
        rig.client().ask::<()>(&short).map_err(|e| e.to_string()),
        "wrong size",
    );
    assert_eq!(rig.count("refused"), 6);
}

#[test]
fn a_backups_key_is_not_given_to_a_second_backup() {
    let (rig, [a, b]) = Rig::with_machines();
    let backup = a.stores(role::BACKUP);
    rig.share_for(&backup).unwrap();
    assert_refused(
        rig.share_for(&b.session(backup.hello(), Hello::new_zeroed())),
        SPENT,
    );
}

#[test]
fn a_newer_policy_of_the_owners_takes_effect() {
    let (rig, [mut a, mut b]) = Rig::with_machines();
    rig.sign_policy(2, "", "keyd.pub", "officer.pem");
    assert_refused(rig.order("policy policy.bin"), "not signed by the owner");
    rig.sign_policy(2, "", "officer.pem", "owner.pem");
    assert_refused(rig.order("policy policy.bin"), "does not name this service");
    rig.give_policy(2, "'export', 'import'").unwrap();
    rig.order("policy policy.bin").unwrap();
    assert_refused(rig.give_policy(2, "'backup'"), "higher number");
    assert_refused(rig.give_policy(1, "'backup'"), "higher number");

    a.policy_number = 2;
    assert_refused(rig.share(&a.sends_to(&b)), "the destination has policy 1");
    assert_refused(rig.share_for(&a.stores(role::BACKUP)), "does not allow");
    b.policy_number = 3;
    rig.share(&a.sends_to(&b)).unwrap();

    // A restore would believe floors up to the number that the machine claims.
    rig.give_policy(3, "'backup', 'escrow'").unwrap();
    a.policy_number = 4;
    for role in [role::BACKUP, role::ESCROW] {
        assert_refused(
            rig.share_for(&a.stores(role)),
            "run `nestedsgx keyd policy`",
        );
        rig.share_for(&b.stores(role)).unwrap();
    }
}
