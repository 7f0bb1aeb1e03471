//! The keys by which a key service knows this machine. They come from the root of its seal keys, so
//! they outlive a reboot and a signed upgrade, and change when the operator advances the CPUSVN.

use nestedsgx_abi::protocol::key_service::{AttestedEnrolment, Enrolment};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::key_service;
use nestedsgx_attest_core::report_data::Purpose;
use p384::SecretKey;
use zerocopy::{Immutable, IntoBytes};

use super::{Keys, expand};
use crate::{Platform, Refusal};

pub(crate) struct Enrolled {
    pub signing: SecretKey,
    pub encryption: SecretKey,
    pub public: Enrolment,
}

/// The AMD-SP's word that this firmware says `body` to a key service.
pub(crate) fn vouch_for(
    platform: &impl Platform,
    body: &(impl IntoBytes + Immutable),
) -> Result<[u8; AttestationReport::SIZE], Refusal> {
    let report = platform.report(&Purpose::KeyService.report_data(body.as_bytes()), None);
    Ok(zerocopy::transmute!(report.or(Err(Refusal::Unavailable))?))
}

impl Keys {
    pub(crate) fn enrolled<P: Platform>(&self, platform: &P) -> Result<&Enrolled, Refusal> {
        self.enrolled.try_call_once(|| {
            let version = platform.cpusvn();
            let root = self.root(platform, version)?;
            let key = |name: &[u8]| {
                let scalar = expand::<48>(&root, &[b"NestedSGX enrolment", &version.0, name]);
                // Only 2^-194 of the values are not P-384 scalars.
                SecretKey::from_slice(&*scalar).or(Err(Refusal::InvalidRequest))
            };
            let (signing, encryption) = (key(b"signing")?, key(b"encryption")?);
            Ok(Enrolled {
                public: key_service::enrolment(&signing, &encryption),
                signing,
                encryption,
            })
        })
    }

    pub(super) fn attested_enrolment<P: Platform>(
        &self,
        platform: &P,
    ) -> Result<AttestedEnrolment, Refusal> {
        let enrolment = self.enrolled(platform)?.public;
        let report = vouch_for(platform, &enrolment)?;
        Ok(AttestedEnrolment { enrolment, report })
    }
}
