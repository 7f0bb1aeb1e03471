//! Starting the OVMF that the launch carried.

use crate::{KERNEL, memory};
use nestedsgx_abi::snp::cpuid::CpuidPage;
use nestedsgx_abi::snp::secrets::SecretsPage;
use nestedsgx_ovmf::{self as ovmf, Ovmf};
use nestedsgx_svsm_core::launch::{GUEST_SECRETS, Handover, UEFI};
use zerocopy::IntoBytes;

unsafe extern "C" {
    fn jump_to_reset_vector() -> !;
}

/// Gives OVMF what a launch would, had it no firmware above it. It validates the rest of RAM itself.
pub fn start(handover: &Handover, cpuid: &CpuidPage) -> ! {
    // SAFETY: the firmware has opened these pages to the guest, and nothing else refers to them.
    let (image, secrets) = unsafe {
        (
            core::slice::from_raw_parts(UEFI.start as *const u8, ovmf::BYTES),
            &mut *(GUEST_SECRETS as *mut SecretsPage),
        )
    };
    let ovmf = Ovmf::parse(image).unwrap_or_else(|error| match error {
        ovmf::Error::NotOvmf => fatal!(
            "there is no kernel; give a bzImage as the fw_cfg file {KERNEL}, or an IGVM file with OVMF"
        ),
        error => fatal!("cannot start OVMF: {error}"),
    });
    let map = ovmf
        .memory_map(handover)
        .unwrap_or_else(|error| fatal!("cannot start OVMF: {error}"));

    ovmf.sections().for_each(memory::validate_range);
    secrets.svsm_caa = ovmf.calling_area;
    for (address, bytes) in [
        (ovmf.secrets, secrets.as_bytes()),
        (ovmf.cpuid, cpuid.as_bytes()),
        (ovmf.map_area.start, map.as_bytes()),
    ] {
        // SAFETY: it fits in a section, and those are validated RAM below the stub.
        unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }
    memory::move_calling_area(ovmf.calling_area);
    // SAFETY: the stub has finished.
    unsafe { jump_to_reset_vector() }
}
