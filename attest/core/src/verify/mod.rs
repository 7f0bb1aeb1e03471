//! The verifier, but for time and revocation, which `nestedsgx-attest` adds.

mod chain;
mod check;
mod expectations;
mod peer;
pub mod roots;
mod x509;

use alloc::format;
use alloc::string::ToString;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use nestedsgx_abi::sgx::ReportBody;
use nestedsgx_abi::snp_report::{AttestationReport, ECDSA_P384_SHA384, SigningKey};

pub use chain::{Anchors, Chain, key_name, signing_certificate};
pub use check::{Cause, Check, Link, Outcome};
pub use expectations::Expectations;
pub use peer::admit_peer;
pub use x509::{Certificate, RevocationList, Role};

use crate::quote::Quote;

pub const REPORT_VERSIONS: RangeInclusive<u32> = 2..=5;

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
            Self::Quote(quote) => Some(zerocopy::transmute!(*quote.report_body())),
        }
    }

    /// Checks that the SNP report is of a kind that we can verify, and gives its kind of key.
    pub fn check_format(&self) -> Result<SigningKey, Check> {
        let report = self.snp_report();
        if !REPORT_VERSIONS.contains(&report.version) {
            let detail = format!(
                "the SNP report has version {}, and this release reads versions {} to {}",
                report.version,
                REPORT_VERSIONS.start(),
                REPORT_VERSIONS.end()
            );
            return Err(Link::Format.fail(Cause::UnsupportedVersion, detail));
        }
        let key = report.signing_key();
        key.filter(|_| report.signature_algo == ECDSA_P384_SHA384)
            .ok_or_else(|| {
                let detail = "the report bears no ECDSA P-384 signature by a VCEK or VLEK";
                Link::ReportSignature.fail(Cause::BadReportSignature, detail)
            })
    }
}

/// The checks that were made, in the order of the links.
pub struct Findings {
    pub checks: Vec<Check>,
    /// The chain, if one could be built.
    pub chain: Option<Chain>,
}

impl Findings {
    /// The first failed check. The evidence is accepted only if there is none.
    pub fn failure(&self) -> Option<&Check> {
        self.checks.iter().find(|check| check.cause().is_some())
    }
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
    let mut findings = Findings {
        checks: Vec::new(),
        chain: None,
    };
    match authenticate(evidence, certificates, anchors, expected, &mut findings) {
        Ok(()) => {}
        Err(check) => findings.checks.push(check),
    }
    if let (None, Some(chain)) = (findings.failure(), &findings.chain) {
        let claims = appraise(evidence, chain, expected);
        findings.checks.extend(claims);
    }
    findings
}

fn authenticate(
    evidence: &Evidence<'_>,
    certificates: &[Certificate],
    anchors: &Anchors,
    expected: &Expectations,
    findings: &mut Findings,
) -> Result<(), Check> {
    let key = evidence.check_format()?;
    let report = evidence.snp_report();
    let form = match evidence {
        Evidence::Report(_) => "a bare",
        Evidence::Quote(_) => "a NestedSGX quote with an",
    };
    let detail = format!("{form} SNP report of version {}", report.version);
    findings.checks.push(Link::Format.pass(detail));

    let signing = signing_certificate(&report, certificates).ok_or_else(|| {
        let detail = match key {
            SigningKey::Vcek => "the VCEK is missing; supply it with --certs, or pass --fetch",
            SigningKey::Vlek => {
                "a VLEK signed the report and it is missing; only the cloud provider has it, so \
                 take it from an extended report and supply it with --certs"
            }
        };
        Link::SigningCertificate.fail(Cause::MissingCertificate, detail)
    })?;
    let chain = anchors.chain(signing, certificates)?;
    findings
        .checks
        .extend(chain.checks(expected.allow_simulated));
    findings.checks.extend(chain.check_report(&report, key));
    findings.chain = Some(chain);
    Ok(())
}

/// Checks what an authentic SNP report says, and what hangs from it.
fn appraise(evidence: &Evidence<'_>, chain: &Chain, expected: &Expectations) -> Vec<Check> {
    let (report, enclave) = (evidence.snp_report(), evidence.enclave());
    let mut checks = Vec::from([
        check_vmpl(report.vmpl, enclave.is_some()),
        expected.check_guest_policy(&report),
    ]);
    checks.extend(expected.check_tcb(&report, chain.product));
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
    checks.extend([
        Link::QuoteSignature.pass("the attestation key signed the enclave's report"),
        expected.check_quote_owner(&report.host_data, quote.policy()),
        expected.check_enclave(&enclave),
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
