//! Reading a log, and finding where it has been edited, reordered or cut.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use serde::Deserialize;

use crate::ledger::Ledger;
use crate::record::{self, Head, Record, VERSION};

/// Several times the longest record, which is one with a policy.
const MAX_LINE: u64 = 64 << 10;

/// What a log is held to.
pub struct Trust<'a> {
    pub key: &'a VerifyingKey,
    /// Records that it must have.
    pub heads: &'a [Head],
    /// The first this many signatures are not checked, because a head covers them.
    pub covered: u64,
}

pub struct Chain {
    pub head: Head,
    pub ledger: Ledger,
    /// The bytes up to the end of the last whole record's line.
    pub length: u64,
    pub ends_its_line: bool,
    /// The bytes after those: a record that a crash cut short, or that is being written.
    pub unfinished: u64,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// The record after `last`, if `line` is that.
fn follow(line: &str, last: &Head, trust: &Trust) -> Result<Record> {
    const FOREIGN: &str = "it is not a record of an audit log";
    let (json, signature) = record::split(line).context(FOREIGN)?;
    let due = last.number + 1;
    if due == 1 || due > trust.covered {
        let checked = Signature::from_slice(&signature.0)
            .and_then(|signature| trust.key.verify(&record::signed_bytes(json), &signature));
        match (checked, due) {
            (Ok(()), _) => {}
            (Err(_), 1) => bail!("it was edited, or this is the log of another key service"),
            (Err(_), _) => bail!("its signature is wrong: it was edited"),
        }
    }
    let Versioned { version } = serde_json::from_str(json).ok().context(FOREIGN)?;
    ensure!(
        (1..=VERSION).contains(&version),
        "it has version {version}, and this release reads versions 1 to {VERSION}"
    );
    let record: Record = serde_json::from_str(json).ok().context(FOREIGN)?;
    ensure!(
        record.number == due,
        "it holds record {} where {due} belongs: records were reordered, removed or repeated",
        record.number
    );
    ensure!(
        record.previous == last.hash,
        "it does not follow the record before it: one of them was edited or replaced"
    );
    Ok(record)
}

/// Calls `visit` on each record that is right as far as the earlier ones can show.
pub fn read(source: impl Read, trust: &Trust, mut visit: impl FnMut(Record)) -> Result<Chain> {
    let mut source = BufReader::new(source);
    let (mut head, mut ledger) = (Head::default(), None::<Ledger>);
    let (mut length, mut unfinished, mut ends_its_line) = (0, 0, true);
    let (mut bytes, mut version) = (Vec::new(), 1);
    for line_number in 1u64.. {
        bytes.clear();
        let count = (&mut source).take(MAX_LINE).read_until(b'\n', &mut bytes)? as u64;
        let text = String::from_utf8_lossy(&bytes);
        // A copy may have passed through an editor or another system.
        let line = text.trim_start_matches('\u{feff}').trim_ascii();
        let is_last = !bytes.ends_with(b"\n") && count < MAX_LINE;
        if is_last && record::split(line).is_none_or(|(_, signature)| signature.0.len() != 96) {
            unfinished = count;
            break;
        }
        (length, ends_its_line) = (length + count, !is_last);
        if !line.is_empty() {
            let place = || format!("line {line_number} of the log");
            let record = follow(line, &head, trust).with_context(place)?;
            head = Head::of(record.number, line);
            let is_other = |known: &Head| known.number == head.number && *known != head;
            ensure!(
                !trust.heads.iter().any(is_other),
                "record {} does not match the head: the log was edited or replaced",
                head.number
            );
            // An earlier version has weaker rules.
            ensure!(
                record.version >= version,
                "{} has an earlier version than the record before it",
                place()
            );
            version = record.version;
            let applied = match &mut ledger {
                Some(ledger) => ledger.apply(&record.event, record.time, version),
                None => Ledger::new(&record.event, head.hash.clone()).map(|new| ledger = Some(new)),
            };
            applied.with_context(|| format!("{} breaks the service's rules", place()))?;
            visit(record);
        }
        if is_last {
            break;
        }
    }
    if let Some(known) = trust.heads.iter().find(|known| known.number > head.number) {
        bail!(
            "the log is cut: it has {} records, and the head is record {}",
            head.number,
            known.number
        );
    }
    Ok(Chain {
        ledger: ledger.context("the log has no records")?,
        head,
        length,
        ends_its_line,
        unfinished,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Claim, Event, Party, Purpose};
    use crate::service::der;
    use nestedsgx_keyd_protocol::{Action, Hex, Release, Status};
    use p384::ecdsa::SigningKey;
    use p384::ecdsa::signature::Signer;

    const RELEASED_UNTIL: u64 = 1000;

    /// A log in which a service grants a restore at `time`, whatever the rules say, after a release
    /// that `releaser` signed. The service has key 1, and the officer key 2. `versions` are those
    /// of the records before the release, and from it on.
    fn audit_restore(
        releaser: Option<u8>,
        time: u64,
        names_machine: bool,
        versions: [u32; 2],
    ) -> Result<(), String> {
        let key = |seed| SigningKey::from_slice(&[seed; 48]).unwrap();
        let sign = |seed, bytes: &[u8]| Signer::<Signature>::sign(&key(seed), bytes).to_bytes();
        let (mut log, mut head) = (String::new(), Head::default());
        let mut append = |time, event| {
            let record = Record {
                version: versions[usize::from(head.number >= 3)],
                number: head.number + 1,
                previous: head.hash.clone(),
                time,
                client: None,
                event,
            };
            let json = serde_json::to_string(&record).unwrap();
            let line = record::join(&json, &sign(1, &record::signed_bytes(&json)));
            head = Head::of(record.number, &line);
            log += &(line + "\n");
            head.hash.clone()
        };
        let [service, officer] = [1, 2].map(|seed| der(key(seed).verifying_key()).unwrap());
        let founded = Event::Founded {
            owner: officer.clone(),
            service,
            officer,
            follows: None,
            after_loss: false,
        };
        let mut status = Status {
            log: append(0, founded),
            ..Status::default()
        };
        let claim = |purpose, session| Claim {
            purpose,
            key: Hex::of("key"),
            policy: None,
            parties: vec![Party {
                name: Some("a".into()),
                machine: Hex::of("a"),
                session: Hex::of([session]),
            }],
        };
        let mut order = |seed, action| {
            let order = status.next_order(action);
            status.orders += 1;
            let signature = sign(seed, &order.signed_bytes());
            Event::Ordered(order.signed(&signature))
        };
        let (name, machine) = ("a".into(), Hex::of("a"));
        append(0, order(2, Action::Enrol { name, machine }));
        append(0, Event::Granted(claim(Purpose::Backup, 1)));
        if let Some(seed) = releaser {
            let mut release =
                Release::new(Hex::of("key"), "a".into(), Hex::of("a"), RELEASED_UNTIL);
            release.to = release.to.filter(|_| names_machine);
            append(0, order(seed, Action::Release(release)));
        }
        append(time, Event::Granted(claim(Purpose::Restore, 2)));

        let trust = Trust {
            key: &key(1).into(),
            heads: &[],
            covered: 0,
        };
        (read(log.as_bytes(), &trust, drop).map(drop)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_signed_log_that_breaks_the_rules_does_not_verify() {
        assert_eq!(audit_restore(Some(2), RELEASED_UNTIL, true, [2, 2]), Ok(()));
        let cause = |releaser, time| audit_restore(releaser, time, true, [2, 2]).unwrap_err();
        assert!(cause(Some(2), RELEASED_UNTIL + 1).contains("expired"));
        assert!(cause(Some(1), 0).contains("not signed by the officer"));
        assert!(cause(None, 0).contains("no unused release"));
    }

    #[test]
    fn only_a_log_of_version_1_can_have_a_release_to_any_machine() {
        let audit = |versions| audit_restore(Some(2), 0, false, versions);
        assert_eq!(audit([1, 1]), Ok(()));
        assert!(audit([1, 2]).unwrap_err().contains("one enrolled machine"));
        assert!(audit([2, 1]).unwrap_err().contains("an earlier version"));
        assert!(audit([2, 3]).unwrap_err().contains("it has version 3"));
    }
}
