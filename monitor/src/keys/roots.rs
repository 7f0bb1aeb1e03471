//! The secrets that come from the AMD-SP, and the facts of the launch that select them.

use nestedsgx_abi::snp_request::{GuestFields, KeySelection, RequestError};
use nestedsgx_attest_core::report_data::Purpose;
use spin::{Mutex, Once};
use zeroize::Zeroizing;

use super::{CpuSvn, SecureProcessor};

type Root = Zeroizing<[u8; 32]>;

/// What our own report says about this launch.
pub(super) struct Launch {
    pub latest: CpuSvn,
    pub host_data: [u8; 32],
    has_id_block: bool,
}

#[derive(Default)]
pub(super) struct Roots {
    launch: Once<Launch>,
    /// The first is that of the current CPUSVN. Older ones share the rest, so that no enclave can
    /// make the others wait for the AMD-SP.
    cache: Mutex<[Option<(CpuSvn, Root)>; 8]>,
}

impl Roots {
    pub fn launch(&self, sp: &impl SecureProcessor) -> Result<&Launch, RequestError> {
        self.launch.try_call_once(|| {
            // This report stays in the monitor, and would vouch for no key if it did not.
            let report = sp.report(&Purpose::Aik.report_data(&[]), None)?;
            Ok(Launch {
                latest: CpuSvn::latest(&report),
                host_data: report.host_data,
                has_id_block: report.id_key_digest != [0; 48],
            })
        })
    }

    /// The root of all that is sealed to `cpusvn`. The AMD-SP refuses one beyond the platform's.
    pub fn sealing(&self, sp: &impl SecureProcessor, cpusvn: CpuSvn) -> Result<Root, RequestError> {
        let cached = |(version, root): &(CpuSvn, Root)| (*version == cpusvn).then(|| root.clone());
        if let Some(root) = self.cache.lock().iter().flatten().find_map(cached) {
            return Ok(root);
        }

        // The AMD-SP mixes in the ID key by itself. Without one the host could claim any family
        // and image, so only the measurement keeps other firmware out.
        let firmware = match self.launch(sp)?.has_id_block {
            true => GuestFields::FAMILY_ID | GuestFields::IMAGE_ID,
            false => GuestFields::MEASUREMENT,
        };
        let root = sp.derived_key(&select(firmware, cpusvn))?;

        let entry = Some((cpusvn, root.clone()));
        let [current, older @ ..] = &mut *self.cache.lock();
        if cpusvn == sp.cpusvn() {
            *current = entry;
        } else {
            older.rotate_right(1);
            older[0] = entry;
        }
        Ok(root)
    }
}

/// The root of the attestation key, which no other firmware and no earlier version can derive.
pub(super) fn attestation(sp: &impl SecureProcessor, latest: CpuSvn) -> Result<Root, RequestError> {
    let firmware = GuestFields::MEASUREMENT | GuestFields::FAMILY_ID | GuestFields::IMAGE_ID;
    sp.derived_key(&select(firmware, latest))
}

fn select(firmware: GuestFields, version: CpuSvn) -> KeySelection {
    KeySelection {
        fields: firmware | GuestFields::POLICY | GuestFields::GUEST_SVN | GuestFields::TCB_VERSION,
        guest_svn: version.guest_svn(),
        tcb: version.tcb(),
    }
}
