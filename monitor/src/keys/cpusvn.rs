//! CPUSVN: the version of the platform and firmware to which data is sealed.

use nestedsgx_abi::snp_report::{AttestationReport, TcbVersion};

/// A `TCB_VERSION`, the ID block's `GUEST_SVN` (little-endian), and a label.
///
/// Each sealing root has its own label, so that sealed data, which records its CPUSVN, names its root.
/// The label selects a key and protects nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuSvn(pub [u8; 16]);

impl CpuSvn {
    /// The latest that the AMD-SP gives keys for. Some of its releases hold a request against the
    /// committed TCB, and some against the TCB at launch.
    pub(crate) fn latest(report: &AttestationReport) -> Self {
        let (committed, launch) = (report.committed_tcb.0, report.launch_tcb.0);
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&core::array::from_fn::<_, 8, _>(|i| {
            committed[i].min(launch[i])
        }));
        bytes[8..12].copy_from_slice(&report.guest_svn.to_le_bytes());
        Self(bytes)
    }

    pub(crate) fn new(versions: &[u8], label: [u8; 4]) -> Self {
        Self(core::array::from_fn(|i| {
            if i < 12 { versions[i] } else { label[i - 12] }
        }))
    }

    pub(super) fn label(self) -> [u8; 4] {
        core::array::from_fn(|i| self.0[12 + i])
    }

    pub(super) fn tcb(self) -> TcbVersion {
        TcbVersion(core::array::from_fn(|i| self.0[i]))
    }

    pub(super) fn guest_svn(self) -> u32 {
        u32::from_le_bytes(core::array::from_fn(|i| self.0[8 + i]))
    }

    /// Whether any component is later than in `limit`. In every processor's `TCB_VERSION` each
    /// byte is a component of its own.
    pub(crate) fn is_beyond(self, limit: Self) -> bool {
        core::iter::zip(self.tcb().0, limit.tcb().0).any(|(own, limit)| own > limit)
            || self.guest_svn() > limit.guest_svn()
    }
}
