//! The firmware parses a peer's certificates on a small heap.

use nestedsgx_attest_core::verify::roots::BUILT_IN;
use nestedsgx_attest_core::verify::{Certificate, RevocationList};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watched;

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: Watched = Watched;

#[test]
fn no_claimed_length_is_allocated() {
    let genuine = BUILT_IN[0].certificate;
    assert!(Certificate::from_der(genuine).is_ok());
    LARGEST.store(0, Relaxed);
    for at in 0..genuine.len() - 4 {
        let mut forged = genuine.to_vec();
        forged[at..at + 4].copy_from_slice(&[0x83, 0x10, 0, 0]);
        let _ = Certificate::from_der(&forged);
    }
    // A list whose algorithm has a parameter of 1 MiB.
    let list = b"\x30\x11\x30\x0f\x02\x01\x01\x30\x0a\x06\x03\x2a\x03\x04\x04\x83\x10\0\0";
    assert!(RevocationList::from_der(list).is_err());
    assert!(LARGEST.load(Relaxed) < 16 << 10, "{LARGEST:?} bytes");
}
