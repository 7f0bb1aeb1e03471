//! The attestation identity key (AIK), and quotes.

use alloc::boxed::Box;

use nestedsgx_abi::sgx::{AttributeFlags, Attributes, ErrorCode, Report, TargetInfo, xfrm};
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_attest_core::cert_table::CertTable;
use nestedsgx_attest_core::quote::{self, Contents};
use p384::ecdsa::SigningKey;
use zerocopy::FromZeros;

use super::{Certificates, CpuSvn, KeyError, Keys, SecureProcessor, expand, roots};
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

/// How far we are with the AMD-SP.
#[derive(Default)]
pub(super) struct Quoting {
    /// The platform's version, if it has changed since the first report.
    updated: Option<CpuSvn>,
    aik: Option<SigningKey>,
    voucher: Option<Voucher>,
}

/// The AMD-SP's report on the AIK, with what the host attached to it.
struct Voucher {
    report: AttestationReport,
    certificates: Box<Certificates>,
}

impl Quoting {
    fn prepare(
        &mut self,
        sp: &impl SecureProcessor,
        at_launch: CpuSvn,
    ) -> Result<(&SigningKey, &Voucher), Refusal> {
        let version = self.updated.unwrap_or(at_launch);
        if self.aik.is_none() {
            let root = roots::attestation(sp, version).map_err(KeyError::from)?;
            // Only 2^-194 of the values are not P-384 scalars.
            self.aik = SigningKey::from_slice(&*expand::<48>(&root, &[b"NestedSGX AIK"])).ok();
        }
        if let (Some(aik), None) = (&self.aik, &self.voucher) {
            let mut certificates = Certificates::new_box_zeroed().or(Err(Refusal::NoMemory))?;
            let report_data = quote::aik_report_data(aik.verifying_key());
            let report = sp.report(&report_data, Some(&mut certificates));
            let report = report.map_err(KeyError::from)?;
            if CpuSvn::latest(&report) == version {
                self.voucher = Some(Voucher {
                    report,
                    certificates,
                });
            } else {
                // The host committed an update meanwhile. A key of the old TCB must not be vouched
                // for by a report of the new one.
                (self.updated, self.aik) = (Some(CpuSvn::latest(&report)), None);
            }
        }
        let ready = self.aik.as_ref().zip(self.voucher.as_ref());
        ready.ok_or(Refusal::Unavailable)
    }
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

        let launch = self.roots.launch(platform).map_err(KeyError::from)?;
        let mut quoting = self.quoting.lock();
        let (aik, voucher) = quoting.prepare(platform, launch.latest)?;
        // The host chose the CPUSVN, and `EREPORT` repeats it unchecked.
        let overstated = CpuSvn(report.body.cpusvn).is_beyond(CpuSvn::latest(&voucher.report));
        require(!overstated, ErrorCode::InvalidCpuSvn)?;

        let policy = self.policy.lock();
        let contents = Contents {
            report_body: zerocopy::transmute_ref!(&report.body),
            snp_report: &voucher.report,
            policy: policy.as_ref().map(|policy| policy.signed.bytes()),
            restored: local.says_restored(report),
            floors: Default::default(),
            // A verifier can get certificates elsewhere, so a broken table does not stop a quote.
            certificates: CertTable::parse(&*voucher.certificates).unwrap_or_default(),
        };
        quote::encode(&contents, aik, out).or(Err(Refusal::InvalidRequest))
    }
}
