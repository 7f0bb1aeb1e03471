//! The wrappers in which other software hands a report or a quote over.
//!
//! Nothing in a wrapper is trusted. Its evidence is verified like any other, and whatever else it
//! says counts only through a [`Binding`].

mod azure;
mod go_sev_guest;
mod open_enclave;
mod peer_certificate;
mod ra_tls;
mod trustee;

use nestedsgx_attest_core::quote::Quote;
use nestedsgx_attest_core::verify::{Cause, Check, Link};
use serde_json::Value;

use crate::input;

pub(crate) use azure::certificates as azure_certificates;
#[cfg(feature = "tls")]
pub(crate) use ra_tls::open as open_certificate;

/// A quote or an SNP report, and what came around it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Opened {
    pub evidence: Vec<u8>,
    /// The name of the wrapper, if there was one.
    pub wrapper: Option<&'static str>,
    /// Whether the wrapper is an SGX runtime's, in which a bare report has no place.
    pub(crate) needs_quote: bool,
    /// Each in any form that [`crate::Collateral::parse`] takes.
    pub certificates: Vec<Vec<u8>>,
    pub binding: Option<Binding>,
    /// A part of the wrapper that is not verified.
    pub unchecked: Option<&'static str>,
}

/// What a wrapper says that the report data vouches for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// An RA-TLS certificate's key, as a DER `SubjectPublicKeyInfo`.
    Key(Vec<u8>),
    /// Azure's runtime claims, or Open Enclave's custom claims.
    Claims(Vec<u8>),
}

#[derive(Debug)]
pub struct Binding {
    pub bound: Bound,
    /// The report data must be one of these, and then zeros.
    digests: Vec<Vec<u8>>,
}

impl Binding {
    pub fn holds(&self, report_data: &[u8; 64]) -> bool {
        let mut rests = (self.digests.iter()).filter_map(|one| report_data.strip_prefix(&one[..]));
        rests.any(|rest| rest.iter().all(|&byte| byte == 0))
    }

    pub(crate) fn check(&self, report_data: &[u8; 64]) -> Check {
        let what = match self.bound {
            Bound::Key(_) => "the certificate's key",
            Bound::Claims(_) => "the claims beside the evidence",
        };
        if self.holds(report_data) {
            return Link::Binding.pass(format!("the report data vouches for {what}"));
        }
        let detail = format!("the report data does not vouch for {what}: they are not one pair");
        Link::Binding.fail(Cause::BindingMismatch, detail)
    }
}

/// Takes the wrapper off `file`, if it has one. Binary forms may also be in hex or base64.
pub fn open(file: &[u8]) -> Result<Opened, String> {
    if file.len() > input::MAX_SIZE {
        return Err("the evidence is too large: the limit is 1 MiB".into());
    }
    // A caller who has seen our vendor ID reads the report body at its offset in these bytes. So
    // they must not pass as anything else, such as UTF-16 text in front of a certificate.
    if Quote::is_ours(file) {
        return Ok(open_enclave::open_headless(file));
    }
    if let Some(opened) = open_text(file) {
        return opened;
    }
    let bytes = input::binary(file)?;
    if Quote::is_ours(&bytes) {
        Ok(open_enclave::open_headless(&bytes))
    } else if bytes.starts_with(azure::MAGIC) {
        azure::open(&bytes)
    } else if bytes.starts_with(&[0x30, 0x82]) {
        ra_tls::open(&bytes)
    } else if go_sev_guest::is_attestation(&bytes) {
        go_sev_guest::open(&bytes)
    } else {
        let bare = || {
            Ok(Opened {
                evidence: bytes.to_vec(),
                ..Opened::default()
            })
        };
        (open_enclave::open(&bytes).or_else(|| open_text(&bytes))).unwrap_or_else(bare)
    }
}

fn open_text(file: &[u8]) -> Option<Result<Opened, String>> {
    let text = input::text(file);
    let text = text.trim_end_matches('\0').trim();
    if text.contains('\0') {
        None
    } else if text.starts_with('{') {
        Some(open_json(text))
    } else if text.contains("-----BEGIN") {
        Some(ra_tls::open_pem(text))
    } else if text.starts_with("report") && text.contains("policy:") {
        Some(Err(
            "this is go-sev-guest's text form; ask it for -outform proto or bin".into(),
        ))
    } else if text.starts_with("eyJ") && text.matches('.').count() == 2 {
        let reason = "this is a JSON Web Token, which is an attestation service's verdict and not \
                      evidence; give the report that was sent to that service";
        Some(Err(reason.into()))
    } else {
        None
    }
}

fn open_json(text: &str) -> Result<Opened, String> {
    let json: Value = serde_json::from_str(text)
        .map_err(|error| format!("the JSON is damaged or cut short: {error}"))?;
    let has = |key| json.get(key).is_some();
    if has("attestation_report") {
        trustee::open_snp(&json)
    } else if has("hcl_report") || has("report") && has("vcek") {
        trustee::open_azure(&json)
    } else if has("vcekCert") {
        Err("this is Azure's certificate JSON and holds no report; pass it with --certs".into())
    } else if json["report"].is_object() {
        Err("this is go-sev-guest's JSON form; ask it for -outform proto or bin".into())
    } else if has("quote") {
        Err("this JSON looks like Trustee's evidence from Intel SGX or TDX; verify it there".into())
    } else {
        Err("this JSON is not Trustee's evidence from SEV-SNP, the one kind that is read".into())
    }
}
