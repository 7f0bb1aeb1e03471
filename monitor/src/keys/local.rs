//! Local attestation. Its keys come from a secret that is new at each launch, so a report proves
//! that an enclave runs in this very VM, and no key of an older firmware or TCB can forge one.

use aes::Aes128Enc;
use cmac::{Cmac, Mac};
use hkdf::Hkdf;
use nestedsgx_abi::sgx::{Report, ReportBody, TargetInfo};
use sha2::Sha256;
use zerocopy::{FromZeros, IntoBytes};
use zeroize::Zeroizing;

use crate::platform::{NoEntropy, Platform};

pub(super) struct Secret {
    root: Hkdf<Sha256>,
    /// The SDM's `CR_REPORT_KEYID`.
    keyid: [u8; 32],
}

/// An identity's report data is otherwise unused, and moves with the enclave.
pub(crate) const fn is_restored(identity: &ReportBody) -> bool {
    identity.reportdata[0] != 0
}

pub(crate) const fn mark_restored(identity: &mut ReportBody) {
    identity.reportdata[0] = 1;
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

    /// A restored enclave's reports have a KEYID of their own. That chooses the MAC's key, so it cannot
    /// be changed, and the body stays as runtimes expect it.
    pub fn report(&self, body: ReportBody, target: &TargetInfo, restored: bool) -> Report {
        let mut keyid = self.keyid;
        keyid[0] ^= u8::from(restored);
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

    /// Of an authentic report.
    pub fn says_restored(&self, report: &Report) -> bool {
        report.keyid != self.keyid
    }

    fn mac(&self, body: &ReportBody, target: &TargetInfo, keyid: &[u8; 32]) -> Cmac<Aes128Enc> {
        let key = self.report_key(target, keyid);
        Cmac::<Aes128Enc>::new((&*key).into()).chain_update(body.as_bytes())
    }
}
