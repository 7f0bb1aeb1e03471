//! The outcome of checking one link. The serialised names are part of `verify --json`.

use alloc::string::String;

use serde::Serialize;

/// The links from a root to an enclave, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    /// The format around the evidence, such as a certificate or a token.
    Wrapper,
    /// The format of the quote or report.
    Format,
    /// The root certificate.
    Root,
    /// The root's signature of the intermediate certificate.
    Intermediate,
    /// The intermediate's signature of the VCEK or VLEK.
    SigningCertificate,
    /// The certificates' periods of validity.
    Validity,
    /// The root's revocation list.
    Revocation,
    /// The match between the certificate's TCB and the report's.
    CertificateTcb,
    /// The match between the certificate's chip and the report's.
    ChipId,
    /// The signature of the SNP report.
    ReportSignature,
    /// The level that asked for the report.
    Vmpl,
    /// The SNP guest policy.
    GuestPolicy,
    /// The least TCB.
    Tcb,
    /// The host's protections, and the list of chips.
    Platform,
    /// The launch measurement or ID block.
    Firmware,
    /// The binding of the attestation key to the report.
    AttestationKey,
    /// The signature of the quote.
    QuoteSignature,
    /// The owner, and the policy in force.
    Owner,
    /// The things that the policy allows.
    Permissions,
    /// The kind of enclave.
    Enclave,
    /// The enclave's measurement, signer and versions.
    Identity,
    /// The data in the report.
    ReportData,
    /// The binding of the wrapper's key or claims to the evidence.
    Binding,
    /// The TLS handshake with a server.
    Handshake,
}

/// The causes for which evidence is refused. JSON has each name in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// The evidence cannot be read.
    Malformed,
    /// Its version is not one that this release reads.
    UnsupportedVersion,
    /// Its root is not trusted.
    UnknownRoot,
    /// It comes from the simulator.
    Simulated,
    /// A certificate is missing.
    MissingCertificate,
    /// A certificate is damaged or forged.
    BadCertificate,
    /// A certificate belongs to another chain.
    WrongIssuer,
    /// A certificate is not valid yet.
    NotYetValid,
    /// A certificate has expired.
    Expired,
    /// A certificate or key is revoked.
    Revoked,
    /// The revocation list cannot be trusted.
    BadRevocationList,
    /// A revocation list is required, and there is none.
    NoRevocationList,
    /// The certificate is for another TCB.
    TcbMismatch,
    /// The certificate is for another chip.
    ChipIdMismatch,
    /// The report's signature is wrong.
    BadReportSignature,
    /// The host asked for the report.
    HostReport,
    /// A level other than VMPL0 asked for the report.
    NotVmpl0,
    /// The host may debug the guest.
    DebugGuest,
    /// The guest may have a migration agent.
    MigrationAgent,
    /// The TCB is below the least.
    TcbTooOld,
    /// The host lacks a required protection.
    PlatformMismatch,
    /// The chip is not among those expected.
    ChipNotListed,
    /// The firmware is not the expected one.
    FirmwareMismatch,
    /// The expectations name no firmware.
    FirmwareNotNamed,
    /// The ID block's signer is not trusted.
    UntrustedSigner,
    /// The report does not bind the attestation key.
    KeyNotBound,
    /// The quote's signature is wrong.
    BadQuoteSignature,
    /// The owner's policy is not valid.
    BadPolicy,
    /// The owner is not trusted.
    UntrustedOwner,
    /// A policy's number is below the least.
    PolicyTooOld,
    /// The policy allows backups.
    PolicyAllowsBackup,
    /// The policy allows escrow.
    PolicyAllowsEscrow,
    /// An enclave was expected, and the evidence has none.
    NotAnEnclave,
    /// The enclave can be debugged.
    DebugEnclave,
    /// The enclave is not the expected one.
    IdentityMismatch,
    /// A security version is below the least.
    SvnTooOld,
    /// The report's data is not the expected one.
    ReportDataMismatch,
    /// The evidence does not bind the wrapper's key or claims.
    BindingMismatch,
    /// The enclave was restored from a backup.
    Restored,
}

/// The result of one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The link holds.
    Pass,
    /// The link is accepted, but the relying party should know something.
    Warning,
    /// The link is broken, for this cause.
    Fail(Cause),
}

/// One link, and what was found there.
#[derive(Clone, Debug)]
pub struct Check {
    /// The link that was checked.
    pub link: Link,
    /// The result.
    pub outcome: Outcome,
    /// The result in words.
    pub detail: String,
}

impl Link {
    /// A check that passed.
    pub fn pass(self, detail: impl Into<String>) -> Check {
        self.check(Outcome::Pass, detail.into())
    }

    /// A check that passed with a warning.
    pub fn warn(self, detail: impl Into<String>) -> Check {
        self.check(Outcome::Warning, detail.into())
    }

    /// A check that failed.
    pub fn fail(self, cause: Cause, detail: impl Into<String>) -> Check {
        self.check(Outcome::Fail(cause), detail.into())
    }

    /// A detail may quote the evidence, whose control characters must reach no terminal or log.
    fn check(self, outcome: Outcome, detail: String) -> Check {
        let detail = detail.replace(char::is_control, "\u{fffd}");
        Check {
            link: self,
            outcome,
            detail,
        }
    }
}

impl Check {
    /// The cause, if the check failed.
    pub fn cause(&self) -> Option<Cause> {
        match self.outcome {
            Outcome::Fail(cause) => Some(cause),
            Outcome::Pass | Outcome::Warning => None,
        }
    }
}
