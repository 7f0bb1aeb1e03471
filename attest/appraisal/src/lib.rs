//! The verifier, but for time and revocation, which `nestedsgx-attest` adds. It needs only a heap,
//! so an enclave can link it.
//!
//! `nestedsgx-attest-core` authenticates an SNP report. This crate holds what the report says, and
//! the quote that hangs from it, against a relying party's expectations. The firmware needs none of
//! that.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod expectations;
mod owner;
mod platform;

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use nestedsgx_abi::sgx::ReportBody;
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::quote::Quote;
use nestedsgx_attest_core::verify::{
    Anchors, Cause, Certificate, Chain, Check, Findings, Link, authenticate,
};

pub use expectations::Expectations;
pub use platform::{chip_id_hex, is_outdated};

/// What a verifier is given.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// An SNP report from any guest.
    Report(&'a AttestationReport),
    Quote(Quote<'a>),
}

impl Evidence<'_> {
    pub fn snp_report(&self) -> AttestationReport {
        match self {
            Self::Report(report) => **report,
            Self::Quote(quote) => quote.snp_report(),
        }
    }

    pub fn enclave(&self) -> Option<ReportBody> {
        match self {
            Self::Report(_) => None,
            Self::Quote(quote) => Some(enclave_of(quote)),
        }
    }
}

fn enclave_of(quote: &Quote) -> ReportBody {
    zerocopy::transmute!(*quote.report_body())
}

/// The names of `flags` as users write them, such as `skip-zero-pages`.
pub fn flag_names(flags: impl bitflags::Flags) -> Vec<String> {
    let names = flags.iter_names();
    names
        .map(|(name, _)| name.to_lowercase().replace('_', "-"))
        .collect()
}

/// Verifies `evidence` with `certificates`, which may come in any order and hold other chips' too.
///
/// Claims are compared with `expected` only once the signature over them has been verified.
pub fn verify(
    evidence: &Evidence<'_>,
    certificates: &[Certificate],
    anchors: &Anchors,
    expected: &Expectations,
) -> Findings {
    let report = evidence.snp_report();
    let mut findings = authenticate(&report, certificates, anchors, expected.allow_simulated);
    if (findings.checks.iter()).all(|check| check.link != Link::Format) {
        let form = match evidence {
            Evidence::Report(_) => "a bare",
            Evidence::Quote(_) => "a NestedSGX quote with an",
        };
        let detail = format!("{form} SNP report of version {}", report.version);
        findings.checks.insert(0, Link::Format.pass(detail));
    }
    if let (None, Some(chain)) = (findings.failure(), &findings.chain) {
        let claims = appraise(evidence, chain, expected);
        findings.checks.extend(claims);
    }
    findings
}

/// Checks what an authentic SNP report says, and what hangs from it.
fn appraise(evidence: &Evidence<'_>, chain: &Chain, expected: &Expectations) -> Vec<Check> {
    let (report, enclave) = (evidence.snp_report(), evidence.enclave());
    let mut checks = Vec::from([
        check_vmpl(report.vmpl, enclave.is_some()),
        expected.check_guest_policy(&report),
    ]);
    checks.extend(expected.check_platform(&report, chain));
    checks.push(expected.check_firmware(&report, enclave.is_some()));

    let (Evidence::Quote(quote), Some(enclave)) = (evidence, enclave) else {
        if !expected.owner.is_empty() || expected.min_policy.is_some() {
            checks.push(expected.check_owner(&report.host_data, None));
        }
        checks.extend(expected.check_no_enclave());
        checks.push(expected.check_report_data(&report.report_data));
        return checks;
    };
    if let Err(error) = quote.check_aik_binding() {
        checks.push(Link::AttestationKey.fail(Cause::KeyNotBound, error.to_string()));
        return checks;
    }
    checks.push(Link::AttestationKey.pass("the SNP report vouches for it"));
    if let Err(error) = quote.check_signature() {
        checks.push(Link::QuoteSignature.fail(Cause::BadQuoteSignature, error.to_string()));
        return checks;
    }
    checks.push(Link::QuoteSignature.pass("the attestation key signed the enclave's report"));
    checks.extend(expected.check_quote_owner(&report.host_data, quote));
    checks.push(expected.check_enclave(&enclave));
    checks.extend(expected.check_sealing(&report, chain.product, quote));
    checks.extend(quote.is_restored().then(|| expected.check_restored()));
    checks.extend([
        expected.check_identity(&enclave),
        expected.check_report_data(&enclave.reportdata),
    ]);
    checks
}

fn check_vmpl(vmpl: u32, is_quote: bool) -> Check {
    match vmpl {
        4.. => Link::Vmpl.fail(
            Cause::HostReport,
            format!("{vmpl:#x} is no guest's level: the host asked for this report"),
        ),
        1.. if is_quote => Link::Vmpl.fail(
            Cause::NotVmpl0,
            format!("the report is from VMPL {vmpl}, and only VMPL 0 can vouch for an enclave"),
        ),
        _ => Link::Vmpl.pass(format!("the report is from VMPL {vmpl}")),
    }
}
