//! The outcome of checking one link. The serialised names are part of `verify --json`.

use alloc::string::String;

use serde::Serialize;

/// The links from a root to an enclave, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    Wrapper,
    Format,
    Root,
    Intermediate,
    SigningCertificate,
    Validity,
    Revocation,
    CertificateTcb,
    ChipId,
    ReportSignature,
    Vmpl,
    GuestPolicy,
    Tcb,
    Platform,
    Firmware,
    AttestationKey,
    QuoteSignature,
    Owner,
    Permissions,
    Enclave,
    Identity,
    ReportData,
    Binding,
    Handshake,
}

/// Why evidence is refused. docs/attestation.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    Malformed,
    UnsupportedVersion,
    UnknownRoot,
    Simulated,
    MissingCertificate,
    BadCertificate,
    WrongIssuer,
    NotYetValid,
    Expired,
    Revoked,
    BadRevocationList,
    NoRevocationList,
    TcbMismatch,
    ChipIdMismatch,
    BadReportSignature,
    HostReport,
    NotVmpl0,
    DebugGuest,
    MigrationAgent,
    TcbTooOld,
    PlatformMismatch,
    ChipNotListed,
    FirmwareMismatch,
    FirmwareNotNamed,
    UntrustedSigner,
    KeyNotBound,
    BadQuoteSignature,
    BadPolicy,
    UntrustedOwner,
    PolicyTooOld,
    PolicyAllowsBackup,
    PolicyAllowsEscrow,
    NotAnEnclave,
    DebugEnclave,
    IdentityMismatch,
    SvnTooOld,
    ReportDataMismatch,
    BindingMismatch,
    Restored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    /// Accepted, but the relying party should know.
    Warning,
    Fail(Cause),
}

#[derive(Clone, Debug)]
pub struct Check {
    pub link: Link,
    pub outcome: Outcome,
    pub detail: String,
}

impl Link {
    pub fn pass(self, detail: impl Into<String>) -> Check {
        self.check(Outcome::Pass, detail.into())
    }

    pub fn warn(self, detail: impl Into<String>) -> Check {
        self.check(Outcome::Warning, detail.into())
    }

    pub fn fail(self, cause: Cause, detail: impl Into<String>) -> Check {
        self.check(Outcome::Fail(cause), detail.into())
    }

    fn check(self, outcome: Outcome, detail: String) -> Check {
        Check {
            link: self,
            outcome,
            detail,
        }
    }
}

impl Check {
    pub fn cause(&self) -> Option<Cause> {
        match self.outcome {
            Outcome::Fail(cause) => Some(cause),
            Outcome::Pass | Outcome::Warning => None,
        }
    }
}
