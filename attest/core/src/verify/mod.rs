//! The part of the verifier that the firmware needs: from AMD's root to an SNP report.

mod chain;
mod check;
mod peer;
pub mod roots;
mod x509;

use alloc::format;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use nestedsgx_abi::snp_report::{AttestationReport, ECDSA_P384_SHA384, SigningKey};

pub use chain::{Anchors, Chain, key_name, signing_certificate};
pub use check::{Cause, Check, Link, Outcome};
pub use peer::admit_peer;
pub use x509::{Certificate, RevocationList, Role};

/// The versions of SNP reports that can be verified.
pub const REPORT_VERSIONS: RangeInclusive<u32> = 2..=6;

/// Checks that `report` is of a kind that we can verify, and gives its kind of key.
pub fn check_format(report: &AttestationReport) -> Result<SigningKey, Check> {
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

/// The checks that were made, in the order of the links.
pub struct Findings {
    /// Each check, with its result.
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

/// Checks that an AMD-SP under `anchors` signed `report`. `certificates` may come in any order, and
/// hold other chips' too.
pub fn authenticate(
    report: &AttestationReport,
    certificates: &[Certificate],
    anchors: &Anchors,
    allow_simulated: bool,
) -> Findings {
    let built = check_format(report).and_then(|key| {
        let signing = signing_certificate(report, certificates).ok_or_else(|| missing(key))?;
        Ok((key, anchors.chain(signing, certificates)?))
    });
    match built {
        Ok((key, chain)) => Findings {
            checks: [
                chain.checks(allow_simulated),
                chain.check_report(report, key),
            ]
            .concat(),
            chain: Some(chain),
        },
        Err(check) => Findings {
            checks: [check].into(),
            chain: None,
        },
    }
}

/// The refusal of a report for whose kind of key there is no certificate.
fn missing(key: SigningKey) -> Check {
    let detail = match key {
        SigningKey::Vcek => "the VCEK is missing; supply it with --certs, or pass --fetch",
        SigningKey::Vlek => {
            "a VLEK signed the report and it is missing; only the cloud provider has it, so \
             take it from an extended report and supply it with --certs"
        }
        SigningKey::Csvcek => {
            let detail = "the chip-secret VCEK signed the report, and this release lacks the root \
                          of its chain; ask for a report with KEY_SEL 1, the legacy VCEK, or have \
                          the host prefer that key";
            return Link::Root.fail(Cause::UnknownRoot, detail);
        }
    };
    Link::SigningCertificate.fail(Cause::MissingCertificate, detail)
}
