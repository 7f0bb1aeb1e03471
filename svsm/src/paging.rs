//! The firmware's address space. It lies in the upper half, which every enclave's table shares.
//!
//! | Address | What |
//! |---|---|
//! | `DIRECT_BASE` | Guest-physical memory, private. The image and the shared pages are left out. |
//! | `IMAGE_BASE` | The image, never both writable and executable, then the shared pages. |
//! | `AREAS_BASE` | 2 MiB for each vCPU: see [`area`](crate::area). |

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE};
use nestedsgx_svsm_core::launch::{FIRMWARE, IMAGE, SECRETS, SHARED};
use nestedsgx_svsm_core::memory_map::ADDRESS_LIMIT;

pub const DIRECT_BASE: u64 = 0xffff_8000_0000_0000;
pub const IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;
pub const AREAS_BASE: u64 = 0xffff_ffff_c000_0000;

const GIB: u64 = 1 << 30;
const DIRECT_TABLES: usize = (ADDRESS_LIMIT / (512 * GIB)) as usize;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const ACCESSED: u64 = 1 << 5;
pub const DIRTY: u64 = 1 << 6;
const LARGE: u64 = 1 << 7;
const GLOBAL: u64 = 1 << 8;
const NO_EXECUTE: u64 = 1 << 63;

const LINK: u64 = PRESENT | WRITABLE | ACCESSED;
const CODE: u64 = PRESENT | ACCESSED | GLOBAL;
const CONSTANTS: u64 = CODE | NO_EXECUTE;
pub const DATA: u64 = CONSTANTS | WRITABLE | DIRTY;

#[repr(C, align(4096))]
pub struct Table([AtomicU64; 512]);

impl Table {
    pub fn map(&self, index: usize, physical: u64, flags: u64) {
        self.0[index].store(physical | flags | encryption_mask(), Relaxed);
    }

    fn link(&self, index: usize, next: &'static Self) {
        self.map(index, image_physical(next), LINK);
    }

    fn unmap(&self, index: usize) {
        self.0[index].store(0, Relaxed);
    }
}

#[repr(C)]
pub struct Tables {
    pub root: Table,
    /// The last 512 GiB.
    pub top: Table,
    pub image: Table,
    image_pages: [Table; (IMAGE.end - SECRETS).div_ceil(LARGE_PAGE) as usize],
    areas: Table,
    direct: [Table; DIRECT_TABLES],
    direct_first_gib: Table,
}

// SAFETY: zero is a valid `AtomicU64`.
pub static TABLES: Tables = unsafe { core::mem::zeroed() };
static ENCRYPTION_MASK: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    safe static image_rodata: [u8; 0];
    safe static image_data: [u8; 0];
    safe static image_end: [u8; 0];
}

pub fn encryption_mask() -> u64 {
    ENCRYPTION_MASK.load(Relaxed)
}

pub fn image_physical<T>(item: *const T) -> u64 {
    item as u64 - IMAGE_BASE
}

/// Where a guest-physical address can be reached as private memory.
pub fn linear(physical: u64) -> u64 {
    if (SECRETS..IMAGE.end).contains(&physical) {
        IMAGE_BASE + physical
    } else {
        direct(physical)
    }
}

/// As [`linear`], for what is not in the image. No argument makes it point there.
pub fn direct(physical: u64) -> u64 {
    DIRECT_BASE + physical % ADDRESS_LIMIT
}

pub fn root() -> u64 {
    image_physical(&TABLES.root) | encryption_mask()
}

pub fn upper_half() -> impl Iterator<Item = (usize, u64)> {
    (256..256 + DIRECT_TABLES)
        .chain([511])
        .map(|index| (index, TABLES.root.0[index].load(Relaxed)))
}

/// Turns the coarse tables of `entry.s` into the final ones, while running on them.
pub fn build(encryption_mask: u64) {
    ENCRYPTION_MASK.store(encryption_mask, Relaxed);
    let tables = &TABLES;

    let [rodata, data, end] =
        [&image_rodata, &image_data, &image_end].map(|mark| image_physical(mark));
    for page in (SECRETS..end).step_by(PAGE as usize) {
        let flags = match page {
            _ if page < IMAGE.start || page >= data => DATA,
            _ if page < rodata => CODE,
            _ => CONSTANTS,
        };
        let index = ((page - SECRETS) / PAGE) as usize;
        tables.image_pages[index / 512].map(index % 512, page, flags);
    }
    // The processor must see each table whole before it is linked.
    core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
    for index in 0..512usize {
        let page_table = index.checked_sub((SECRETS / LARGE_PAGE) as usize);
        match page_table.and_then(|index| tables.image_pages.get(index)) {
            Some(table) => tables.image.link(index, table),
            None => tables.image.unmap(index),
        }
    }
    tables.image.0[(SHARED.start / LARGE_PAGE) as usize]
        .store(SHARED.start | DATA | LARGE, Relaxed);
    tables.top.link(511, &tables.areas);

    for (index, page) in (0..GIB).step_by(LARGE_PAGE as usize).enumerate() {
        if !FIRMWARE.contains(&page) {
            tables.direct_first_gib.map(index, page, DATA | LARGE);
        }
    }
    for (number, table) in tables.direct.iter().enumerate() {
        (0..512)
            .for_each(|index| table.map(index, (number * 512 + index) as u64 * GIB, DATA | LARGE));
        tables.root.link(256 + number, table);
    }
    tables.direct[0].link(0, &tables.direct_first_gib);

    tables.root.unmap(0);
    tables.top.unmap(0);
    // SAFETY: the new tables map the code and the stack where they were. None of the old entries
    // was global.
    unsafe { switch_to(root()) };
}

pub fn map_area(index: usize, page_table: u64) {
    TABLES.areas.map(index, page_table, LINK);
}

/// Loads CR3, which drops every cached translation but the firmware's own.
///
/// # Safety
/// The table must have the entries of [`upper_half`].
pub unsafe fn switch_to(root: u64) {
    // SAFETY: the caller says that the firmware stays mapped.
    unsafe { asm!("mov cr3, {}", in(reg) root, options(nostack, preserves_flags)) };
}

/// Flushes every TLB of this guest, at every level. The host cannot drop or delay it unseen.
pub fn flush_all() {
    const ASID_AND_GLOBAL: u64 = 0b1100;
    // SAFETY: dropping cached translations is always sound.
    unsafe {
        asm!("invlpgb", "tlbsync", in("rax") ASID_AND_GLOBAL, in("ecx") 0, in("edx") 0, options(nostack));
    }
}
