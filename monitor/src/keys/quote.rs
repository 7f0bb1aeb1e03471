//! The attestation identity key (AIK), and quotes.

use alloc::boxed::Box;

use nestedsgx_abi::sgx::{AttributeFlags, Attributes, ErrorCode, Report, TargetInfo, xfrm};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::cert_table::CertTable;
use nestedsgx_attest_core::quote::{self, Contents, Floors};
use p384::ecdsa::SigningKey;
use zerocopy::FromZeros;

use super::{Certificates, KeyError, Keys, random_key};
use crate::error::require;
use crate::{Platform, Refusal};

/// Stands for Intel's quoting enclave. An enclave could get its report key only by finding a
/// SHA-256 preimage of this text, since `ADOPT` refuses it.
pub(crate) fn target() -> TargetInfo {
    TargetInfo {
        measurement: *b"NestedSGX quoting target, v1\0\0\0\0",
        attributes: Attributes {
            flags: (AttributeFlags::INIT | AttributeFlags::MODE64BIT).bits(),
            xfrm: xfrm::LEGACY,
        },
        ..TargetInfo::new_zeroed()
    }
}

/// The AIK, and the AMD-SP's report on it. The key is drawn in each boot, so that no earlier boot of
/// this firmware, on whatever TCB and under whatever policy, can sign for this one.
#[derive(Default)]
pub(super) struct Quoting {
    aik: Option<SigningKey>,
    /// With what the host attached to it.
    report: Option<(AttestationReport, Box<Certificates>)>,
}

impl Keys {
    /// Writes a quote of `report` to `out`, and gives its size.
    pub(super) fn quote<P: Platform>(
        &self,
        platform: &P,
        report: &Report,
        out: &mut [u8; quote::MAX_SIZE],
    ) -> Result<usize, Refusal> {
        let local = self.local(platform)?;
        let authentic = local.is_authentic(report, &target());
        require(authentic, ErrorCode::MacCompareFail)?;

        let Quoting {
            aik,
            report: attested,
        } = &mut *self.quoting.lock();
        let aik = match aik {
            Some(aik) => aik,
            none => none.insert(random_key(platform)?.into()),
        };
        let (snp_report, certificates) = match attested {
            Some(attested) => attested,
            none => {
                let mut certificates = Certificates::new_box_zeroed().or(Err(Refusal::NoMemory))?;
                let report_data = quote::aik_report_data(aik.verifying_key());
                let report = platform.report(&report_data, Some(&mut certificates));
                none.insert((report.map_err(KeyError::from)?, certificates))
            }
        };

        let history = local.history(report);
        let policy = self.policy.lock();
        let contents = Contents {
            report_body: zerocopy::transmute_ref!(&report.body),
            snp_report,
            policy: policy.as_ref().map(|policy| policy.signed.bytes()),
            restored: history.restored != 0,
            floors: Floors {
                root: history.root_floor.into(),
                enclave: history.floor().into(),
            },
            root_mitigations: history.root_mitigations,
            // A verifier can get certificates elsewhere, so a broken table does not stop a quote.
            certificates: CertTable::parse(&**certificates).unwrap_or_default(),
        };
        quote::encode(&contents, aik, out).or(Err(Refusal::InvalidRequest))
    }
}
