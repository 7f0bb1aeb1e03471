//! Memory as the firmware has it: its own functions to copy and clear, and 2 MiB pages.

use std::alloc::{GlobalAlloc, Layout, System};

// They take the place of the C library's in this program, but not in OpenSSL.
std::arch::global_asm!(
    ".macro guard\n.endm",
    include_str!("../../../svsm/src/copy.s"),
    include_str!("../../../svsm/ghcb/src/libc.s"),
    ".hidden memcpy, memmove, memset, memcmp, bcmp",
);

unsafe extern "C" {
    pub fn guarded_copy(to: *mut u8, from: *const u8, length: usize);
    /// For a page, which must be aligned.
    pub fn guarded_zero(at: *mut u8, length: usize);
}

const LARGE_PAGE: usize = 2 << 20;

/// The yardsticks' buffers get them too.
struct LargePages;

#[global_allocator]
static HEAP: LargePages = LargePages;

fn aligned(layout: Layout) -> Layout {
    match layout.size() {
        LARGE_PAGE.. => layout.align_to(LARGE_PAGE).unwrap_or(layout),
        _ => layout,
    }
}

// SAFETY: every request goes to the system's allocator, with an alignment that is no less.
unsafe impl GlobalAlloc for LargePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and the advice changes no byte.
        unsafe {
            let block = System.alloc(aligned(layout));
            if layout.size() >= LARGE_PAGE {
                libc::madvise(block.cast(), layout.size(), libc::MADV_HUGEPAGE);
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: it was allocated with this layout.
        unsafe { System.dealloc(block, aligned(layout)) }
    }
}
