//! Keys and evidence: `EREPORT`, `EGETKEY`, quotes and the owner's policy. docs/design/keys.md gives
//! the derivations and the reasons for them.
//!
//! Nothing is asked of the AMD-SP before an enclave or the guest needs it, and each answer is kept,
//! so a call that a throttling host interrupts gets further every time that it is repeated.

mod cache;
mod calls;
mod chip;
mod cpusvn;
mod enrolment;
mod fleet;
mod local;
mod policy;
mod quote;
mod request;
mod seal;
mod services;
#[cfg(test)]
mod tests;

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nestedsgx_abi::sgx::{ErrorCode, KeyRequest, Report, ReportBody, TargetInfo};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{INVALID_PARAM, KeySelection, RequestError};
use nestedsgx_attest_core::policy::Policy;
use spin::{Mutex, Once, RwLock};
use zeroize::Zeroizing;

use crate::platform::NoEntropy;
use crate::{Platform, Refusal};
pub(crate) use chip::KeyVersion;
pub use cpusvn::CpuSvn;
pub(crate) use enrolment::report_on;
pub use fleet::Usage;
pub(crate) use fleet::{Incoming, is_as_strong};
pub(crate) use local::History;
pub(crate) use quote::target as quoting_target;
use request::KeyKind;

/// A buffer for the host's certificate table.
pub type Certificates = [u8; 0x4000];

/// The AMD-SP, as the firmware offers it to the monitor. The monitor may hold a lock during these
/// calls.
pub trait SecureProcessor {
    /// The CPUSVN that the host gave at launch. The monitor only passes it on to the guest.
    fn launch_cpusvn(&self) -> Option<CpuSvn>;
    /// Derives a key by `MSG_KEY_REQ`, for VMPL0 and from the VCEK alone.
    fn derived_key(&self, selection: &KeySelection) -> Result<Zeroizing<[u8; 32]>, RequestError>;
    /// Gets a VMPL0 report by `MSG_REPORT_REQ`. `certificates` gets whatever the host supplies.
    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: Option<&mut Certificates>,
    ) -> Result<AttestationReport, RequestError>;
}

/// The ways in which `EGETKEY` and `EREPORT` fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyError {
    /// The leaf raises #GP(0).
    GeneralProtection,
    /// The leaf returns this code.
    Sgx(ErrorCode),
    /// The host withholds the AMD-SP, or there are no random numbers. Repeating the leaf may help.
    Unavailable,
}

impl From<RequestError> for KeyError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::NoResponse => Self::Unavailable,
            // Of what we send, only the versions can be out of range.
            RequestError::Refused(INVALID_PARAM) => Self::Sgx(ErrorCode::InvalidCpuSvn),
            // The host has masked the chip key or disabled the VCEK, so there is no such key.
            RequestError::Refused(_) => Self::Sgx(ErrorCode::InvalidKeyName),
        }
    }
}

impl From<NoEntropy> for KeyError {
    fn from(_: NoEntropy) -> Self {
        Self::Unavailable
    }
}

impl From<KeyError> for Refusal {
    fn from(error: KeyError) -> Self {
        match error {
            KeyError::GeneralProtection => Self::GeneralProtection,
            KeyError::Sgx(code) => Self::Sgx(code),
            KeyError::Unavailable => Self::Unavailable,
        }
    }
}

/// The secrets of one VM.
#[derive(Default)]
pub struct Keys {
    local: Once<local::Secret>,
    chip: chip::Chip,
    enrolled: Mutex<Option<enrolment::Enrolled>>,
    /// Held for each call on the fleet, which bounds what those take of the heap. It comes before `fleet`.
    change: Mutex<()>,
    fleet: RwLock<Option<fleet::InForce>>,
    /// Its lock is taken under `fleet`'s, and held alone.
    usage: Mutex<Usage>,
    cache: cache::SvnCache,
    quoting: Mutex<quote::Quoting>,
    policy: Mutex<Option<policy::InForce>>,
    // Two of the policy's terms, for callers that hold an enclave's lock.
    policy_number: AtomicU64,
    shows_zero_pages: AtomicBool,
}

impl Keys {
    /// Makes the state of a VM that has asked for no secret yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// An enclave's identity for [`ereport`](Self::ereport). Call it under the enclave's lock: any
    /// move or backup that the identity does not show yet is then under this policy or a later one.
    pub fn identity_now(&self, mut identity: ReportBody) -> ReportBody {
        History::lower_floor(&mut identity, self.policy_number.load(Ordering::SeqCst));
        identity
    }

    /// Makes a report for `target`. `identity` describes the calling enclave. Its CPUSVN is not
    /// read, and its report data is its `History`.
    pub fn ereport<P: Platform>(
        &self,
        platform: &P,
        identity: &ReportBody,
        target: &TargetInfo,
        report_data: &[u8; 64],
    ) -> Result<Report, KeyError> {
        let (cpusvn, root_floor, root_mitigations) = self.seals_to(identity);
        let body = ReportBody {
            cpusvn: cpusvn.0,
            reportdata: *report_data,
            ..*identity
        };
        let history = History {
            root_floor,
            root_mitigations,
            ..History::of(identity)
        };
        Ok(self.local(platform)?.report(body, target, history))
    }

    /// Derives the key that the enclave with this identity asks for.
    pub fn egetkey<P: Platform>(
        &self,
        platform: &P,
        identity: &ReportBody,
        request: &KeyRequest,
    ) -> Result<Zeroizing<[u8; 16]>, KeyError> {
        match request::check(identity, request)? {
            KeyKind::Report => {
                let own = local::as_target(identity);
                Ok(self.local(platform)?.report_key(&own, &request.keyid))
            }
            KeyKind::Persistent(scope, details) => Ok(self
                .svn_secrets(platform, (identity, request), scope, &details)?
                .key(&details)),
        }
    }

    pub(crate) fn launch<P: Platform>(&self, platform: &P) -> Result<&chip::Launch, Refusal> {
        Ok(self.chip.launch(platform)?)
    }

    /// Runs `action` on the policy in force, which cannot change meanwhile.
    pub(crate) fn with_policy<T>(&self, action: impl FnOnce(Option<Policy>) -> T) -> T {
        let in_force = self.policy.lock();
        action(in_force.as_ref().map(|policy| policy.signed.policy()))
    }

    /// What the policy in force says of this machine, without the cost of reading it again.
    pub(crate) fn policy_summary(&self) -> policy::PolicySummary {
        (self.policy.lock().as_ref()).map_or_else(Default::default, |policy| policy.summary)
    }

    pub(crate) fn shows_zero_pages(&self) -> bool {
        self.shows_zero_pages.load(Ordering::SeqCst)
    }

    fn local<P: Platform>(&self, platform: &P) -> Result<&local::Secret, NoEntropy> {
        self.local.try_call_once(|| local::Secret::new(platform))
    }
}

/// HKDF-Expand with SHA-256, over the concatenation of `info`.
pub(crate) fn expand<const N: usize>(secret: &[u8; 32], info: &[&[u8]]) -> Zeroizing<[u8; N]> {
    const { assert!(N <= 255 * 32) };
    let mut output = Zeroizing::new([0; N]);
    hkdf::Hkdf::<sha2::Sha256>::from_prk(secret)
        .expect("the secret is as long as the hash")
        .expand_multi_info(info, &mut *output)
        .expect("the length is checked above");
    output
}

pub(crate) fn random_key(platform: &impl Platform) -> Result<p384::SecretKey, Refusal> {
    let mut scalar = Zeroizing::new([0; 48]);
    platform.random(&mut *scalar)?;
    // Only 2^-194 of the values are not P-384 scalars.
    p384::SecretKey::from_slice(&*scalar).or(Err(Refusal::Unavailable))
}
