//! Each vCPU's own memory.
//!
//! A vCPU's *area* is 2 MiB of addresses that hold its [`Local`] page and its three stacks, with
//! unmapped pages between them. Any of those stacks therefore leads to the vCPU's data, and no
//! register that an enclave could set has to. The area is backed by a *block* of physical pages,
//! which begins with the area's page table and the vCPU's VMSA.

use crate::paging::{self, AREAS_BASE, Table};
use core::arch::asm;
use core::ops::Range;
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE};

const LOCAL: Range<u64> = 0..PAGE;
const HV_STACK: Range<u64> = 2 * PAGE..3 * PAGE;
pub const EXCEPTION_STACK: Range<u64> = 4 * PAGE..8 * PAGE;
const MAIN_STACK: Range<u64> = 9 * PAGE..74 * PAGE;

/// Where the VMSA is in a block. Blocks have an even number of pages, so a VMSA is never at a
/// multiple of 2 MiB, where an erratum would make the host fault.
pub const VMSA: u64 = PAGE;
const MAPPED: u64 = 2 * PAGE;
pub const BLOCK_BYTES: u64 = MAPPED + MAIN_STACK.end;
const _: () = assert!(BLOCK_BYTES % (2 * PAGE) == 0);

pub const KERNEL_CODE: u16 = 0x08;
pub const USER_DATA: u16 = 0x13;
pub const USER_CODE: u16 = 0x1b;
const TASK: u16 = 0x20;

/// Which of the TSS's stacks a gate uses.
pub const EXCEPTION_IST: u8 = 1;
pub const HV_IST: u8 = 2;

#[repr(C, packed(4))]
struct Tss {
    unused: [u32; 9],
    ist: [u64; 7],
    reserved: [u16; 5],
    io_map: u16,
}

#[repr(C)]
pub struct Local {
    /// While ring 3 runs: the main stack's pointer, and where ring 3's registers go.
    pub main_rsp: u64,
    pub context: u64,
    /// The linear address of the area's page table.
    pub page_table: u64,
    gdt: [u64; 6],
    tss: Tss,
}

#[repr(C, packed(2))]
pub struct TablePointer {
    pub limit: u16,
    pub base: u64,
}

/// vCPU 0's block, which it needs before any memory has been reserved.
#[repr(C, align(4096))]
pub struct Block([u8; BLOCK_BYTES as usize]);
pub static mut FIRST_BLOCK: Block = Block([0; BLOCK_BYTES as usize]);

fn base(index: usize) -> u64 {
    AREAS_BASE + index as u64 * LARGE_PAGE
}

pub fn stack_top(index: usize) -> u64 {
    base(index) + MAIN_STACK.end
}

/// The number of the vCPU that calls it.
pub fn current() -> usize {
    let rsp: u64;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) rsp, options(nomem, nostack, preserves_flags)) };
    // The first instructions of vCPU 0 run on a stack in the image, below the areas.
    (rsp.saturating_sub(AREAS_BASE) / LARGE_PAGE) as usize
}

/// Maps a vCPU's area, and fills in its descriptor tables.
///
/// # Safety
/// `block` must be validated and have a zeroed first page, and belong to this vCPU alone.
pub unsafe fn prepare(index: usize, block: u64) {
    // SAFETY: the caller gives us the page, and any bytes are a `Table`.
    let table = unsafe { &*(paging::linear(block) as *const Table) };
    for part in [LOCAL, HV_STACK, EXCEPTION_STACK, MAIN_STACK] {
        for offset in part.step_by(PAGE as usize) {
            table.map(
                (offset / PAGE) as usize,
                block + MAPPED + offset,
                paging::DATA,
            );
        }
    }
    paging::map_area(index, block);

    let tss = base(index) + core::mem::offset_of!(Local, tss) as u64;
    let mut ist = [0; 7];
    ist[usize::from(EXCEPTION_IST) - 1] = base(index) + EXCEPTION_STACK.end;
    ist[usize::from(HV_IST) - 1] = base(index) + HV_STACK.end;
    let local = Local {
        main_rsp: 0,
        context: 0,
        page_table: paging::linear(block),
        // There is no 32-bit code segment and no call gate for ring 3 to find.
        gdt: [
            0,
            0x00af_9b00_0000_ffff,
            0x00cf_f300_0000_ffff,
            0x00af_fb00_0000_ffff,
            (size_of::<Tss>() as u64 - 1)
                | ((tss & 0xff_ffff) << 16)
                | (0x89 << 40)
                | ((tss >> 24) << 56),
            tss >> 32,
        ],
        // An I/O map past the limit closes every port.
        tss: Tss {
            unused: [0; 9],
            ist,
            reserved: [0; 5],
            io_map: u16::MAX,
        },
    };
    // SAFETY: the page is in the block.
    unsafe { (paging::linear(block + MAPPED) as *mut Local).write(local) };
}

/// Loads this vCPU's GDT and TSS. Each vCPU does it once.
pub fn load_descriptors() {
    let gdt = base(current()) + core::mem::offset_of!(Local, gdt) as u64;
    let pointer = TablePointer {
        limit: 6 * 8 - 1,
        base: gdt,
    };
    // SAFETY: `prepare` filled the table, and CS is already its 64-bit code segment.
    unsafe {
        asm!("lgdt [{}]", "ltr {:x}", "mov ss, {null:e}", "mov ds, {null:e}", "mov es, {null:e}",
            in(reg) &pointer, in(reg) TASK, null = in(reg) 0, options(nostack, preserves_flags));
    }
}
