//! How much of the heap a piece of code takes. The firmware's heap is small, and running out of it
//! is a panic.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// The bytes in use, and the most that have been.
    static USE: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

fn count(bytes: isize) {
    let (now, most) = USE.get();
    USE.set((now + bytes, most.max(now + bytes)));
}

struct Counted;

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: Counted = Counted;

/// Panics if `work` holds more than `bytes` at any time.
pub fn within<T>(bytes: isize, work: impl FnOnce() -> T) -> T {
    USE.set((0, 0));
    let result = work();
    let (_, most) = USE.get();
    assert!(most <= bytes, "it took {most} bytes of the heap");
    result
}
