//! The secrets that come from the AMD-SP, and the facts of the launch that select them.

use nestedsgx_abi::protocol::fleet::{Binding, RootInfo};
use nestedsgx_abi::sgx::ErrorCode;
use nestedsgx_abi::snp_report::AttestationReport;
use nestedsgx_abi::snp_request::{GuestFields, KeySelection};
use nestedsgx_attest_core::report_data::Purpose;
use spin::{Mutex, Once};
use zeroize::Zeroizing;

use super::{CpuSvn, KeyError, SecureProcessor, expand};
use crate::error::require;

type Secret = Zeroizing<[u8; 32]>;

/// How a simulated AMD-SP begins each `REPORT_ID`. A real one draws that at random, and the host has
/// no say in it.
const SIMULATED: &[u8; 16] = b"NOT AMD HARDWARE";

/// What selects one of a chip's keys. Only a launch that reaches both parts gets that key.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyVersion {
    pub cpusvn: CpuSvn,
    /// A mitigation vector. It is reserved, and zero, in reports before version 5.
    pub mitigations: u64,
}

impl KeyVersion {
    /// The latest that the launch behind `report` gets keys for.
    pub fn latest(report: &AttestationReport) -> Self {
        Self {
            cpusvn: CpuSvn::latest(report),
            mitigations: report.launch_mit_vector,
        }
    }

    /// Whether this has each of the versions and mitigations under which `root` was made.
    pub fn reaches(self, root: &RootInfo) -> bool {
        !CpuSvn(root.cpusvn).is_beyond(self.cpusvn) && root.mitigations & !self.mitigations == 0
    }
}

/// What our own report says about this launch.
pub(crate) struct Launch {
    pub latest: KeyVersion,
    pub binding: Binding,
    pub is_simulated: bool,
}

/// The AMD-SP's answers so far.
#[derive(Default)]
pub(super) struct Chip {
    launch: Once<Launch>,
    /// The newest first.
    answers: Mutex<[Option<(KeySelection, Secret)>; 16]>,
}

impl Chip {
    pub fn launch(&self, sp: &impl SecureProcessor) -> Result<&Launch, KeyError> {
        self.launch.try_call_once(|| {
            // This report stays in the monitor, and would vouch for no key if it did not.
            let report = sp.report(&Purpose::Aik.report_data(&[]), None)?;
            Ok(Launch {
                latest: KeyVersion::latest(&report),
                is_simulated: report.report_id.starts_with(SIMULATED),
                binding: Binding {
                    chip_id: report.chip_id,
                    measurement: report.measurement,
                    id_key_digest: report.id_key_digest,
                    family_id: report.family_id,
                    image_id: report.image_id,
                    host_data: report.host_data,
                    guest_policy: report.policy.0,
                },
            })
        })
    }

    /// The root of all that format version 1 sealed to `version`. The fleet's other members may get it.
    pub fn v1_root(&self, sp: &impl SecureProcessor, version: CpuSvn) -> Result<Secret, KeyError> {
        self.derive(sp, version, 0, GuestFields::empty())
    }

    /// A secret that never leaves this machine. The first of its two parts binds it to the launch. The
    /// second is an answer of the AMD-SP that no other member gets, as it may the first, and that
    /// no launch gets which lacks one of `mitigations`.
    pub fn secret(
        &self,
        sp: &impl SecureProcessor,
        version: CpuSvn,
        mitigations: u64,
    ) -> Result<Secret, KeyError> {
        // An AMD-SP that knows no mitigations would not refuse the request, but never answer it.
        let lacking = mitigations & !self.launch(sp)?.latest.mitigations;
        require(lacking == 0, KeyError::Sgx(ErrorCode::InvalidCpuSvn))?;
        let root = self.v1_root(sp, version)?;
        let private = self.derive(sp, version, mitigations, GuestFields::IMAGE_ID)?;
        Ok(expand(&root, &[b"NestedSGX machine", &*private]))
    }

    /// The AMD-SP refuses a version beyond the platform's.
    fn derive(
        &self,
        sp: &impl SecureProcessor,
        version: CpuSvn,
        mitigations: u64,
        toggled: GuestFields,
    ) -> Result<Secret, KeyError> {
        // The AMD-SP mixes in the ID key by itself. Without one the host could claim any family
        // and image, so only the measurement keeps other firmware out.
        let firmware = match self.launch(sp)?.binding.id_key_digest != [0; 48] {
            true => GuestFields::FAMILY_ID | GuestFields::IMAGE_ID,
            false => GuestFields::MEASUREMENT,
        };
        let always = GuestFields::POLICY | GuestFields::GUEST_SVN | GuestFields::TCB_VERSION;
        let mut fields = (firmware | always) ^ toggled;
        fields.set(GuestFields::MITIGATIONS, mitigations != 0);
        let selection = KeySelection {
            fields,
            mitigations,
            guest_svn: version.guest_svn(),
            tcb: version.tcb(),
        };
        let mut answers = self.answers.lock();
        if let Some((_, secret)) = answers.iter().flatten().find(|it| it.0 == selection) {
            return Ok(secret.clone());
        }
        let secret = sp.derived_key(&selection)?;
        answers.rotate_right(1);
        answers[0] = Some((selection, secret.clone()));
        Ok(secret)
    }
}
