//! What a quote says of its machine's owner and policy, and of its enclave's past.

use nestedsgx_attest::{Cause, Link, Permissions, Product};
use serde_json::json;

use crate::machine::{Machine, digest, signed_policy};
use crate::{assert_refused, assert_verified};

#[test]
fn a_machine_with_an_owner_needs_that_owner_named() {
    let mut machine = Machine::new(Product::Milan).owned(5);
    (machine.floors.root, machine.floors.enclave) = (5.into(), 5.into());
    let owner = machine.owner();
    assert_refused(&machine.verify(""), Link::Owner, Cause::UntrustedOwner);
    assert_refused(
        &machine.verify(&digest("owner", "01", 32)),
        Link::Owner,
        Cause::UntrustedOwner,
    );
    assert_eq!(
        machine
            .verify(&format!("{owner}min-policy = 5"))
            .claims()
            .unwrap()
            .policy_number,
        Some(5)
    );
    assert_refused(
        &machine.verify(&format!("{owner}min-policy = 6")),
        Link::Owner,
        Cause::PolicyTooOld,
    );

    machine.policy = Some(signed_policy(4, 5, Permissions::EXPORT).0);
    assert_refused(&machine.verify(&owner), Link::Owner, Cause::BadPolicy);
    // A policy can still be loaded later.
    machine.policy = None;
    for allowed in ["", "allow-backup = true", "allow-escrow = true"] {
        assert_refused(
            &machine.verify(&format!("{owner}{allowed}")),
            Link::Permissions,
            Cause::PolicyAllowsBackup,
        );
    }
    assert_verified(&machine.verify(&format!("{owner}allow-backup = true\nallow-escrow = true")));
    assert_refused(&machine.verify(""), Link::Owner, Cause::UntrustedOwner);
    assert_refused(
        &machine.verify(&format!("{owner}min-policy = 1")),
        Link::Owner,
        Cause::PolicyTooOld,
    );
}

#[test]
fn a_newer_policy_cannot_be_spliced_into_a_quote() {
    let machine = Machine::new(Product::Milan).owned(5);
    let (mut quote, (newer, _)) = (machine.quote(), signed_policy(3, 6, Permissions::EXPORT));
    quote[1817..][..newer.len()].copy_from_slice(&newer);
    assert_refused(
        &machine.judge(&quote, &machine.owner()),
        Link::QuoteSignature,
        Cause::BadQuoteSignature,
    );
}

#[test]
fn permissions_are_shown_and_backup_and_escrow_each_need_allowing() {
    let mut machine = Machine::new(Product::Milan).owned(1);
    let mut verify = |permissions, allowed: &str| {
        machine.policy = Some(signed_policy(3, 1, permissions).0);
        machine.verify(&(machine.owner() + allowed))
    };
    let harmless = Permissions::all() - Permissions::BACKUP - Permissions::ESCROW;
    let verdict = verify(harmless, "");
    assert_eq!(verdict.claims().unwrap().permissions, Some(harmless));
    assert_eq!(
        verdict.to_json()["permissions"],
        json!(["export", "import", "skip-zero-pages"])
    );
    assert!(
        verdict
            .to_string()
            .contains("allows export, import, skip-zero-pages")
    );

    let (backup, escrow) = ("allow-backup = true", "allow-escrow = true");
    for (permission, own, other, cause) in [
        (
            Permissions::BACKUP,
            backup,
            escrow,
            Cause::PolicyAllowsBackup,
        ),
        (
            Permissions::ESCROW,
            escrow,
            backup,
            Cause::PolicyAllowsEscrow,
        ),
    ] {
        assert_verified(&verify(permission, own));
        assert_refused(&verify(permission, other), Link::Permissions, cause);
        assert_refused(&verify(Permissions::all(), other), Link::Permissions, cause);
    }
}

#[test]
fn both_floors_are_shown() {
    let mut machine = Machine::new(Product::Milan).owned(5);
    (machine.floors.root, machine.floors.enclave) = (3.into(), 4.into());
    let verdict = machine.verify(&machine.owner());
    assert_eq!(
        verdict.to_json()["floors"],
        json!({"root": 3, "enclave": 4})
    );
    assert!(
        verdict
            .to_string()
            .contains("3 for the sealing root and 4 for the enclave")
    );
}

#[test]
fn min_policy_holds_for_the_number_and_both_floors_each_with_its_cure() {
    let verify = |number, root: u64, enclave: u64| {
        let mut machine = Machine::new(Product::Milan).owned(number);
        (machine.floors.root, machine.floors.enclave) = (root.into(), enclave.into());
        machine.verify(&(machine.owner() + "min-policy = 2"))
    };
    assert_verified(&verify(2, 2, 2));
    for (verdict, reason) in [
        (verify(1, 2, 2), "the policy's number is 1"),
        (verify(3, 1, 2), "nestedsgx fleet rotate"),
        (verify(3, 2, 1), "policy; restart the enclave"),
    ] {
        let message = assert_refused(&verdict, Link::Owner, Cause::PolicyTooOld);
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_restored_enclave_is_shown_and_needs_allowing() {
    let mut machine = Machine::new(Product::Milan).owned(1);
    let strict = machine.owner() + "allow-backup = true\n";
    let verdict = machine.verify(&strict);
    assert_verified(&verdict);
    assert_eq!(verdict.to_json()["enclave"]["restored"], false);
    assert!(!verdict.to_string().to_lowercase().contains("restored"));

    machine.restored = true;
    let verdict = machine.verify(&(strict.clone() + "allow-restored = true"));
    assert!(verdict.claims().unwrap().restored);
    assert_eq!(verdict.to_json()["enclave"]["restored"], true);
    assert!(verdict.to_string().contains("was RESTORED"));
    for more in [
        "",
        "refuse-restored = false",
        "refuse-restored = true\nallow-restored = true",
    ] {
        assert_refused(
            &machine.verify(&(strict.clone() + more)),
            Link::Enclave,
            Cause::Restored,
        );
    }

    // The record follows the policy's, and cannot be taken out.
    let mut quote = machine.quote();
    let at = 1813 + 4 + machine.policy.as_ref().unwrap().len();
    assert_eq!(quote[at..at + 4], [2, 0, 0, 0]);
    quote.drain(at..at + 4);
    let length = (quote.len() - 436) as u32;
    quote[432..436].copy_from_slice(&length.to_le_bytes());
    let verdict = machine.judge(&quote, &strict);
    assert_refused(&verdict, Link::QuoteSignature, Cause::BadQuoteSignature);
}
