//! Whether a chain still holds at a given time: validity and revocation.

use std::time::Duration;

use nestedsgx_attest_core::verify::{Anchors, Cause, Chain, Check, Link, RevocationList};
use x509_cert::der::DateTime;

fn show(unix: u64) -> String {
    match DateTime::from_unix_duration(Duration::from_secs(unix)) {
        Ok(date) => format!("{date} ({unix})"),
        Err(_) => unix.to_string(),
    }
}

pub(crate) fn check_validity(chain: &Chain, now: u64) -> Check {
    let mut until = u64::MAX;
    for certificate in [&chain.signing, &chain.intermediate, &chain.root] {
        let (name, (first, last)) = (certificate.name(), certificate.validity());
        if now < first {
            let detail = format!(
                "{name} is not yet valid: it starts at {}, and the time is {}; check the clock, \
                 or try again later",
                show(first),
                show(now)
            );
            return Link::Validity.fail(Cause::NotYetValid, detail);
        }
        if now > last {
            let detail = format!(
                "{name} expired at {}, and the time is {}; get a new one, or pass --at for old \
                 evidence",
                show(last),
                show(now)
            );
            return Link::Validity.fail(Cause::Expired, detail);
        }
        until = until.min(last);
    }
    Link::Validity.pass(format!("valid until {}", show(until)))
}

/// A stale list still revokes. Other products' lists may lie beside this one's, but not alone.
pub(crate) fn check_revocation(
    chain: &Chain,
    lists: &[RevocationList],
    anchors: &Anchors,
    now: u64,
    required: bool,
) -> Check {
    let (link, root, name) = (
        Link::Revocation,
        chain.root.name(),
        chain.intermediate.name(),
    );
    let (own, others): (Vec<_>, Vec<_>) = lists
        .iter()
        .partition(|list| list.is_signed_by(&chain.root));
    let stray = others
        .iter()
        .find(|list| own.is_empty() || !anchors.roots().any(|root| list.is_signed_by(root)));
    if let Some(list) = stray {
        let issuer = list.issuer_name();
        let detail = format!("{root} did not sign the revocation list, which names {issuer}");
        return link.fail(Cause::BadRevocationList, detail);
    }
    if own.iter().any(|list| list.revokes(&chain.intermediate)) {
        return link.fail(Cause::Revoked, format!("{root} has revoked {name}"));
    }
    let shortcoming = match own.iter().map(|list| list.period()).max() {
        None => "not checked: there is no revocation list".to_owned(),
        Some((_, Some(due))) if now > due => {
            format!(
                "the revocation list is stale: a newer one was due at {}",
                show(due)
            )
        }
        Some((issued, _)) => {
            return link.pass(format!("{name} is not on the list of {}", show(issued)));
        }
    };
    if required {
        link.fail(Cause::NoRevocationList, shortcoming)
    } else {
        link.warn(shortcoming)
    }
}
