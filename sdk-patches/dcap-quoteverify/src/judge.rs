//! One verification, with the relying party's settings, in Intel's terms.

use std::path::PathBuf;
use std::{env, fs};

use nestedsgx_attest::{Cause, Collateral, Outcome, Verifier};
use nestedsgx_attest_core::quote::Quote;

use crate::{QuoteResult, Status};

const DEFAULT_SETTINGS: &str = "/etc/nestedsgx/verify.toml";

pub struct Refusal {
    pub status: Status,
    pub result: QuoteResult,
    pub reason: String,
}

impl Refusal {
    pub fn new(status: Status, reason: impl Into<String>) -> Self {
        Self {
            status,
            result: QuoteResult::Unspecified,
            reason: reason.into(),
        }
    }
}

/// Intel's API has no place for what firmware to trust, so that comes from a file. It is read for
/// each quote, so that a change needs no restart.
fn verifier() -> Result<Verifier, String> {
    let path =
        env::var_os("NESTEDSGX_VERIFY_SETTINGS").map_or(DEFAULT_SETTINGS.into(), PathBuf::from);
    let settings = fs::read(&path).map_err(|error| {
        format!(
            "cannot read {} ({error}); name the trusted firmware there, or in the file that \
             NESTEDSGX_VERIFY_SETTINGS points to",
            path.display()
        )
    })?;
    let mut verifier = Verifier::new();
    (verifier.expect_toml(&settings)).map_err(|error| format!("{}: {error}", path.display()))?;
    if let Some(path) = env::var_os("NESTEDSGX_VERIFY_CERTS") {
        verifier.collateral = Collateral::load(path.as_ref()).map_err(|error| error.to_string())?;
    }
    Ok(verifier)
}

/// Returns the result for a quote that is accepted, and the warnings about it.
pub fn judge(quote: &[u8], at: u64) -> Result<(QuoteResult, Vec<String>), Refusal> {
    // The caller reads the enclave's identity at a fixed offset of these bytes. So nothing else that
    // the verifier understands may pass: not a bare report, and not a quote in hex or base64.
    if !Quote::is_ours(quote) {
        let reason = "this is not a NestedSGX quote";
        return Err(Refusal::new(Status::QuoteFormatUnsupported, reason));
    }
    let mut verifier =
        verifier().map_err(|reason| Refusal::new(Status::FileAccessError, reason))?;
    verifier.at = Some(at);
    judge_with(verifier, quote)
}

pub fn judge_with(
    mut verifier: Verifier,
    quote: &[u8],
) -> Result<(QuoteResult, Vec<String>), Refusal> {
    // An outdated chip is the caller's to accept, as with Intel's library. Every other check must
    // still pass, so it is let through here and shows in the result.
    let allowed = std::mem::replace(&mut verifier.expectations.allow_outdated, true);
    let verdict = verifier.verify(quote);
    let Some(failure) = verdict.failure() else {
        let warnings = (verdict.checks().iter()).filter(|check| check.outcome == Outcome::Warning);
        let warnings = warnings.map(|check| {
            format!(
                "{}: {}",
                nestedsgx_attest::link_title(check.link),
                check.detail
            )
        });
        let is_current = verdict
            .claims()
            .is_ok_and(|claims| claims.outdated == Some(false));
        let result = if is_current || allowed {
            QuoteResult::Ok
        } else {
            QuoteResult::OutOfDate
        };
        return Ok((result, warnings.collect()));
    };
    // Callers often accept Intel's milder results, such as "out of date", so no refusal is one.
    let (status, result) = match failure.outcome {
        Outcome::Fail(Cause::Malformed | Cause::UnsupportedVersion) => {
            (Status::QuoteFormatUnsupported, QuoteResult::Unspecified)
        }
        Outcome::Fail(
            Cause::BadReportSignature | Cause::BadQuoteSignature | Cause::KeyNotBound,
        ) => (Status::InvalidSignature, QuoteResult::InvalidSignature),
        Outcome::Fail(Cause::Revoked) => (Status::Revoked, QuoteResult::Revoked),
        Outcome::Fail(Cause::MissingCertificate) => {
            (Status::NoCollateral, QuoteResult::Unspecified)
        }
        Outcome::Fail(Cause::Expired | Cause::NotYetValid) => {
            (Status::ChainExpired, QuoteResult::Unspecified)
        }
        _ => (Status::TcbMismatch, QuoteResult::Unspecified),
    };
    Err(Refusal {
        status,
        result,
        reason: failure.detail.clone(),
    })
}
