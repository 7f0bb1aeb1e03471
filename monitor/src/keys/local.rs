//! Local attestation. Its keys come from a secret that is new at each launch, so a report proves
//! that an enclave runs in this very VM, and no key of an older firmware or TCB can forge one.

use aes::Aes128Enc;
use cmac::{Cmac, Mac};
use hkdf::Hkdf;
use nestedsgx_abi::sgx::{Report, ReportBody, TargetInfo};
use sha2::Sha256;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::Zeroizing;

use crate::platform::{NoEntropy, Platform};

pub(super) struct Secret {
    root: Hkdf<Sha256>,
    /// The SDM's `CR_REPORT_KEYID`.
    keyid: [u8; 32],
}

/// What a quote says of an enclave beside its report body.
///
/// An enclave keeps its part in its identity's report data, which is otherwise unused and moves with
/// it. A report carries all of it in its KEYID. That chooses the MAC's key, so it cannot be changed, and
/// the body stays as runtimes expect it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct History {
    /// 1 if the enclave was restored from a backup.
    pub restored: u64,
    /// The complement of the lowest policy under which it was moved or backed up: zero if it never was.
    pub not_floor: u64,
    pub root_floor: u64,
    pub root_mitigations: u64,
}

impl History {
    pub fn of(identity: &ReportBody) -> Self {
        let [history, _]: [Self; 2] = zerocopy::transmute!(identity.reportdata);
        history
    }

    pub fn floor(self) -> u64 {
        !self.not_floor
    }

    pub fn mark_restored(identity: &mut ReportBody) {
        identity.reportdata[0] = 1;
    }

    pub fn lower_floor(identity: &mut ReportBody, policy: u64) {
        let floor = Self::of(identity).floor().min(policy);
        identity.reportdata[8..16].copy_from_slice((!floor).as_bytes());
    }
}

/// The TARGETINFO that names `enclave`.
pub(super) fn as_target(enclave: &ReportBody) -> TargetInfo {
    TargetInfo {
        measurement: enclave.mrenclave,
        attributes: enclave.attributes,
        configsvn: enclave.configsvn,
        miscselect: enclave.miscselect,
        configid: enclave.configid,
        ..TargetInfo::new_zeroed()
    }
}

impl Secret {
    pub fn new(platform: &impl Platform) -> Result<Self, NoEntropy> {
        let (mut root, mut keyid) = (Zeroizing::new([0; 32]), [0; 32]);
        platform.random(&mut *root)?;
        platform.random(&mut keyid)?;
        Ok(Self {
            root: Hkdf::new(None, &*root),
            keyid,
        })
    }

    pub fn report_key(&self, target: &TargetInfo, keyid: &[u8; 32]) -> Zeroizing<[u8; 16]> {
        let dependencies: [&[u8]; 6] = [
            keyid,
            &target.measurement,
            target.attributes.as_bytes(),
            target.miscselect.as_bytes(),
            &target.configid,
            target.configsvn.as_bytes(),
        ];
        let mut key = Zeroizing::new([0; 16]);
        (self.root.expand_multi_info(&dependencies, &mut *key)).expect("the key is short");
        key
    }

    pub fn report(&self, body: ReportBody, target: &TargetInfo, history: History) -> Report {
        let keyid = self.masked(zerocopy::transmute!(history));
        let mac = self.mac(&body, target, &keyid).finalize();
        Report {
            body,
            keyid,
            mac: mac.into_bytes().into(),
        }
    }

    /// Whether `EREPORT` made `report` for `target`. It compares in constant time.
    pub fn is_authentic(&self, report: &Report, target: &TargetInfo) -> bool {
        let mac = self.mac(&report.body, target, &report.keyid);
        mac.verify(&report.mac.into()).is_ok()
    }

    /// The history that an authentic report carries.
    pub fn history(&self, report: &Report) -> History {
        zerocopy::transmute!(self.masked(report.keyid))
    }

    fn masked(&self, bytes: [u8; 32]) -> [u8; 32] {
        core::array::from_fn(|i| bytes[i] ^ self.keyid[i])
    }

    fn mac(&self, body: &ReportBody, target: &TargetInfo, keyid: &[u8; 32]) -> Cmac<Aes128Enc> {
        let key = self.report_key(target, keyid);
        Cmac::<Aes128Enc>::new((&*key).into()).chain_update(body.as_bytes())
    }
}
