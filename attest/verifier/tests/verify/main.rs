//! The verifier against AMD's real reports, and against a test authority for what no real report
//! has. A comment such as "snpguest#57" names the public report that a test reproduces.

mod bounds;
mod chains;
mod forms;
#[cfg(feature = "kds")]
mod key_server;
mod machine;
mod owners;
mod peers;
mod platforms;
mod quotes;
mod ra_tls;
mod real;
mod samples;
mod wrapped;

use nestedsgx_attest::{Cause, Link, Outcome, Verdict};
use nestedsgx_attest_authority as authority;

#[track_caller]
fn assert_verified(verdict: &Verdict) {
    assert!(verdict.verified(), "{verdict}");
}

/// Gives the refusal's message.
#[track_caller]
fn assert_refused(verdict: &Verdict, link: Link, cause: Cause) -> String {
    let failure = verdict
        .failure()
        .unwrap_or_else(|| panic!("accepted:\n{verdict}"));
    assert_eq!(
        (failure.link, failure.cause()),
        (link, Some(cause)),
        "{verdict}"
    );
    assert!(verdict.claims().is_err() && verdict.to_json()["verified"] == false);
    failure.detail.clone()
}

fn outcome(verdict: &Verdict, link: Link) -> Option<Outcome> {
    let check = verdict.checks().iter().find(|check| check.link == link);
    check.map(|check| check.outcome)
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1;
    bytes
}

/// An extended report's certificate table, padded to whole pages as Linux gives it.
fn table(entries: &[([u8; 16], &[u8])]) -> Vec<u8> {
    let (mut head, mut body) = (Vec::new(), Vec::new());
    for (guid, value) in entries {
        let offset = 24 * (entries.len() + 1) + body.len();
        head.extend(guid);
        head.extend((offset as u32).to_le_bytes());
        head.extend((value.len() as u32).to_le_bytes());
        body.extend(*value);
    }
    let mut table = [head, vec![0; 24], body].concat();
    table.resize(table.len().next_multiple_of(4096), 0);
    table
}
