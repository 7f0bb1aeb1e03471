//! Keys and evidence: `EREPORT`, `EGETKEY`, quotes and the owner's policy. docs/sealing.md gives
//! the derivations and the reasons for them.
//!
//! Nothing is asked of the AMD-SP before an enclave or the guest needs it, and each answer is kept,
//! so a call that a throttling host interrupts gets further every time that it is repeated.

mod calls;
mod cpusvn;
mod enrolment;
mod inheritance;
mod keyring;
mod local;
mod policy;
mod quote;
mod recent;
mod request;
mod roots;
mod seal;
mod services;
mod sheet;
#[cfg(test)]
pub(crate) mod tests;

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nestedsgx_abi::sgx::{ErrorCode, KeyRequest, Report, ReportBody, TargetInfo};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{INVALID_PARAM, KeySelection, RequestError};
use nestedsgx_attest_core::policy::Policy;
use spin::{Mutex, Once, RwLock, RwLockWriteGuard};
use zeroize::Zeroizing;

use crate::error::require;
use crate::platform::NoEntropy;
use crate::{Platform, Refusal};
pub use cpusvn::CpuSvn;
pub(crate) use enrolment::vouch_for;
pub(crate) use inheritance::Bequest;
use keyring::View;
pub(crate) use local::{is_restored, mark_restored};
pub(crate) use quote::target as quoting_target;
use request::Wanted;
use seal::{Details, Leaves, Scope};
pub use services::attest;

/// Room for the host's certificate table.
pub type Certificates = [u8; 0x4000];

/// What the keys need from the firmware. The monitor may hold a lock during these calls.
pub trait SecureProcessor {
    /// The CPUSVN that the operator gave at launch. It is host input, and never changes.
    fn cpusvn(&self) -> CpuSvn;
    /// `MSG_KEY_REQ` for VMPL0, from the VCEK alone.
    fn derived_key(&self, selection: &KeySelection) -> Result<Zeroizing<[u8; 32]>, RequestError>;
    /// `MSG_REPORT_REQ` for VMPL0. `certificates` gets whatever the host supplies.
    fn report(
        &self,
        report_data: &[u8; 64],
        certificates: Option<&mut Certificates>,
    ) -> Result<AttestationReport, RequestError>;
}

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
    roots: roots::Roots,
    enrolled: Once<enrolment::Enrolled>,
    keyring: RwLock<keyring::Keyring>,
    /// Raised, under the keyring's write lock, whenever the records that count may change.
    keyring_changes: AtomicU64,
    recent: recent::Recent,
    quoting: Mutex<quote::Quoting>,
    policy: Mutex<Option<policy::InForce>>,
    /// The policy's word on that, for callers that hold an enclave's lock.
    shows_zero_pages: AtomicBool,
}

impl Keys {
    pub fn new() -> Self {
        Self::default()
    }

    /// `identity` describes the calling enclave. Its CPUSVN is not read, and its report data says only
    /// whether it was restored.
    pub fn ereport<P: Platform>(
        &self,
        platform: &P,
        identity: &ReportBody,
        target: &TargetInfo,
        report_data: &[u8; 64],
    ) -> Result<Report, KeyError> {
        let cpusvn = View::new(&self.keyring.read(), platform.cpusvn()).cpusvn_of(identity);
        let body = ReportBody {
            cpusvn: cpusvn.0,
            reportdata: *report_data,
            ..*identity
        };
        Ok(self
            .local(platform)?
            .report(body, target, is_restored(identity)))
    }

    pub fn egetkey<P: Platform>(
        &self,
        platform: &P,
        identity: &ReportBody,
        request: &KeyRequest,
    ) -> Result<Zeroizing<[u8; 16]>, KeyError> {
        match request::check(identity, request)? {
            Wanted::Report => {
                let own = local::as_target(identity);
                Ok(self.local(platform)?.report_key(&own, &request.keyid))
            }
            Wanted::Lasting(scope, details) => Ok(self
                .leaves(platform, identity, scope, &details)?
                .key(&details)),
        }
    }

    fn leaves<P: Platform>(
        &self,
        platform: &P,
        identity: &ReportBody,
        scope: Scope,
        details: &Details,
    ) -> Result<Leaves, KeyError> {
        let keyring = self.keyring.read();
        let view = View::new(&keyring, platform.cpusvn());
        let local = view.local_version(identity, CpuSvn(scope.cpusvn));
        let path = recent::Path {
            keyring: self.keyring_changes.load(Ordering::Relaxed),
            scope,
            local: local.0,
            isvsvn: details.isvsvn,
            configsvn: details.configsvn,
            reserved: 0,
        };
        if let Some(leaves) = self.recent.get(&path) {
            return Ok(leaves);
        }
        let inherited = view.leaves(&scope, details);
        drop(keyring);
        let leaves = match inherited {
            Some(leaves) => leaves,
            None => {
                let scope = Scope {
                    cpusvn: local.0,
                    ..scope
                };
                let (isv, config) = scope.trees(&*self.root(platform, local)?);
                Leaves::under(&isv, &config, details)
            }
        };
        self.recent.put(path, leaves.clone());
        Ok(leaves)
    }

    /// The only way to change the keyring.
    fn change_keyring(&self) -> RwLockWriteGuard<'_, keyring::Keyring> {
        let keyring = self.keyring.write();
        self.keyring_changes.fetch_add(1, Ordering::Relaxed);
        keyring
    }

    fn root<P: Platform>(
        &self,
        platform: &P,
        version: CpuSvn,
    ) -> Result<Zeroizing<[u8; 32]>, KeyError> {
        let allowed = !version.is_beyond(platform.cpusvn());
        require(allowed, KeyError::Sgx(ErrorCode::InvalidCpuSvn))?;
        Ok(self.roots.sealing(platform, version)?)
    }

    /// Runs `action` on the policy in force, which cannot change meanwhile.
    pub(crate) fn with_policy<T>(&self, action: impl FnOnce(Option<Policy>) -> T) -> T {
        let in_force = self.policy.lock();
        action(in_force.as_ref().map(|policy| policy.signed.policy()))
    }

    /// What the policy in force says of this machine, without the cost of reading it again.
    pub(crate) fn terms(&self) -> policy::Terms {
        (self.policy.lock().as_ref()).map_or_else(Default::default, |policy| policy.terms)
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
