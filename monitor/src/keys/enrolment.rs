//! The keys by which a key service knows this machine. They come from its own chip, so they outlive a
//! reboot and a signed upgrade. They change when the current root has a version or a mitigation
//! that they lack.

use nestedsgx_abi::protocol::key_service::{AttestedEnrolment, Enrolment};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::key_service;
use nestedsgx_attest_core::report_data::Purpose;
use p384::SecretKey;
use zerocopy::{Immutable, IntoBytes};

use super::{CpuSvn, Keys, expand};
use crate::{Platform, Refusal};

#[derive(Clone)]
pub(crate) struct Enrolled {
    /// The secret behind the keys.
    source: (CpuSvn, u64, bool),
    pub signing: SecretKey,
    pub encryption: SecretKey,
    pub public: Enrolment,
}

/// A VMPL0 report that binds `body`, for a key service.
pub(crate) fn report_on(
    platform: &impl Platform,
    body: &(impl IntoBytes + Immutable),
) -> Result<[u8; AttestationReport::SIZE], Refusal> {
    let report = platform.report(&Purpose::KeyService.report_data(body.as_bytes()), None);
    Ok(zerocopy::transmute!(report.or(Err(Refusal::Unavailable))?))
}

impl Keys {
    pub(crate) fn enrolled<P: Platform>(&self, platform: &P) -> Result<Enrolled, Refusal> {
        let source @ (version, mitigations, is_v1) = self.with_fleet(|fleet| {
            // Other members have the root behind the keys of version 1, so those guard no later root.
            let is_v1 = fleet.member.has_v1_roots != 0 && fleet.current().is_v1 != 0;
            let member = fleet.member;
            Ok((CpuSvn(member.enrolled_at), member.enrolled_under, is_v1))
        })?;
        let mut enrolled = self.enrolled.lock();
        if let Some(known) = enrolled.as_ref().filter(|known| known.source == source) {
            return Ok(known.clone());
        }
        let root = match is_v1 {
            true => self.chip.v1_root(platform, version)?,
            false => self.chip.secret(platform, version, mitigations)?,
        };
        let key = |name: &[u8]| {
            let scalar = expand::<48>(&root, &[b"NestedSGX enrolment", &version.0, name]);
            // Only 2^-194 of the values are not P-384 scalars.
            SecretKey::from_slice(&*scalar).or(Err(Refusal::InvalidRequest))
        };
        let (signing, encryption) = (key(b"signing")?, key(b"encryption")?);
        let public = key_service::enrolment(&signing, &encryption);
        Ok(enrolled
            .insert(Enrolled {
                source,
                signing,
                encryption,
                public,
            })
            .clone())
    }

    pub(super) fn attested_enrolment<P: Platform>(
        &self,
        platform: &P,
    ) -> Result<AttestedEnrolment, Refusal> {
        let enrolment = self.enrolled(platform)?.public;
        let report = report_on(platform, &enrolment)?;
        Ok(AttestedEnrolment { enrolment, report })
    }
}
