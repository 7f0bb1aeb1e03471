//! The pages that the firmware shares with the host.

use crate::area;
use crate::paging::IMAGE_BASE;
use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering};
use nestedsgx_abi::snp::PAGE;
use nestedsgx_ghcb::{Ghcb, SharedMemory, console, msr};
use nestedsgx_svsm_core::launch::{MAX_VCPUS, SHARED};

const PAGES: usize = ((SHARED.end - SHARED.start) / PAGE) as usize;
// SAFETY: `paging::build` maps it so, for good, before any other code runs.
const ALL: SharedMemory =
    unsafe { SharedMemory::new(IMAGE_BASE + SHARED.start, SHARED.start, PAGES * 4096) };

/// Each vCPU has a GHCB and a doorbell page. The buffers follow those.
pub const FW_CFG_BUFFER: SharedMemory = ALL.pages(2 * MAX_VCPUS, 1);
/// For guest requests to the AMD-SP.
pub const REQUEST: SharedMemory = ALL.pages(2 * MAX_VCPUS + 1, 1);
pub const RESPONSE: SharedMemory = ALL.pages(2 * MAX_VCPUS + 2, 1);
pub const CERTIFICATES: SharedMemory = ALL.pages(2 * MAX_VCPUS + 3, 4);

/// This vCPU's GHCB.
pub fn ghcb() -> Ghcb {
    Ghcb::new(ALL.pages(2 * area::current(), 1))
}

/// This vCPU's doorbell page.
pub fn doorbell() -> SharedMemory {
    ALL.pages(2 * area::current() + 1, 1)
}

pub fn fatal(cause: fmt::Arguments<'_>) -> ! {
    static DYING: [AtomicBool; MAX_VCPUS] = [const { AtomicBool::new(false) }; MAX_VCPUS];
    if DYING[area::current()].swap(true, Ordering::Relaxed) {
        msr::terminate();
    }
    console::fatal(ghcb(), cause)
}
