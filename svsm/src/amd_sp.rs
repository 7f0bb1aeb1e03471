//! The AMD-SP under the monitor. There is no channel to it, so keys and quotes are unavailable.

use crate::cpu::Cpu;
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{KeySelection, RequestError};
use nestedsgx_monitor::keys::{Certificates, CpuSvn, SecureProcessor};
use zeroize::Zeroizing;

impl SecureProcessor for Cpu {
    fn cpusvn(&self) -> CpuSvn {
        CpuSvn::default()
    }

    fn derived_key(&self, _: &KeySelection) -> Result<Zeroizing<[u8; 32]>, RequestError> {
        Err(RequestError::NoResponse)
    }

    fn report(
        &self,
        _: &[u8; 64],
        _: Option<&mut Certificates>,
    ) -> Result<AttestationReport, RequestError> {
        Err(RequestError::NoResponse)
    }
}
