//! A heap that can be searched, with what has been freed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const BYTES: usize = 192 << 20;

#[repr(align(4096))]
struct Arena(#[expect(dead_code, reason = "it is reached by address")] [u8; BYTES]);

/// What watching threads allocate. No part of it is used twice.
static mut ARENA: Arena = Arena([0; BYTES]);
static TAKEN: AtomicUsize = AtomicUsize::new(0);
/// Each watching thread has this much.
const SHARE: usize = BYTES / 3;

thread_local! {
    /// While the thread watches, where in the arena its next block can start.
    static NEXT: Cell<Option<usize>> = const { Cell::new(None) };
}

fn arena() -> *mut u8 {
    (&raw mut ARENA).cast()
}

struct Allocator;

impl Allocator {
    /// A zeroed block, if the thread watches.
    fn watched(layout: Layout) -> Option<*mut u8> {
        let at = NEXT.get()?.next_multiple_of(layout.align());
        NEXT.set(Some(at + layout.size()));
        let fits = at % SHARE + layout.size() + 4096 < SHARE;
        Some(match fits {
            true => arena().wrapping_add(at),
            false => std::process::abort(),
        })
    }
}

// SAFETY: a block is the system's, or an aligned part of the arena that no other block has.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        Self::watched(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        Self::watched(layout).unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub(arena().addr()) >= BYTES {
            // SAFETY: the block is the system's, and the caller keeps the same contract.
            unsafe { System.dealloc(block, layout) }
        }
    }
}

#[global_allocator]
static HEAP: Allocator = Allocator;

/// All that this thread allocates from now on.
pub struct Heap(usize);

impl Heap {
    pub fn watch() -> Self {
        let start = TAKEN.fetch_add(SHARE, Relaxed);
        assert!(start < BYTES, "the arena serves three tests");
        NEXT.set(Some(start));
        Self(start)
    }

    pub fn holds(&self, secret: &[u8]) -> bool {
        let length = NEXT.get().unwrap() - self.0;
        // SAFETY: both are in bounds, and no other thread uses this part of the arena. C reads it, to
        // which padding is bytes like any others.
        let found = unsafe {
            let start = arena().add(self.0).cast();
            libc::memmem(start, length, secret.as_ptr().cast(), secret.len())
        };
        !found.is_null()
    }
}
