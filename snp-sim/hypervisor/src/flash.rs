//! The guest's RAM just below 4 GiB. QEMU has its BIOS there, so other pages stand in.

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use nestedsgx_snp_model::layout::{FLASH, FLASH_BYTES};
use nestedsgx_snp_model::{LARGE_PAGE, PAGE};

/// For those pages, their page table and a page directory.
pub const ROOM: u64 = FLASH_BYTES + FLASH_BYTES / LARGE_PAGE * PAGE + PAGE;

const GIB: u64 = 1 << 30;
const PRESENT_WRITABLE: u64 = 3;
const LARGE: u64 = 1 << 7;

static BACKING: AtomicU64 = AtomicU64::new(0);

/// QEMU's address for a page of the guest.
pub fn backing(gpa: u64) -> u64 {
    if FLASH.contains(&gpa) {
        BACKING.load(Relaxed) + (gpa - FLASH.start)
    } else {
        gpa
    }
}

/// Makes the simulator's own accesses to [`FLASH`] reach the same pages as the guest's.
///
/// # Safety
/// `root` must be the tables of `boot.s`, in use on this processor alone. `room` must be
/// [`ROOM`] bytes of RAM that nothing else uses.
pub unsafe fn map(root: u64, room: u64) {
    BACKING.store(room, Relaxed);
    let (tables, directory) = (room + FLASH_BYTES, room + ROOM - PAGE);
    // SAFETY: each use names an entry of a table in `room`, or of the one after `root`.
    let set = |table: u64, index: u64, entry: u64| unsafe {
        ((table + 8 * index) as *mut u64).write_volatile(entry | PRESENT_WRITABLE);
    };
    for index in 0..FLASH_BYTES / PAGE {
        set(tables, index, room + index * PAGE);
    }
    for (index, address) in (0..).zip((3 * GIB..4 * GIB).step_by(LARGE_PAGE as usize)) {
        let entry = match address.checked_sub(FLASH.start) {
            Some(offset) => tables + offset / LARGE_PAGE * PAGE,
            None => address | LARGE,
        };
        set(directory, index, entry);
    }
    set(root + PAGE, 3, directory);
    // SAFETY: all else is mapped as it was.
    unsafe { asm!("mov cr3, {}", in(reg) root, options(nostack, preserves_flags)) };
}
