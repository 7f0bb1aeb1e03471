//! Memory that the host can change at any time. No reference to its bytes ever exists.

use core::sync::atomic::AtomicU64;

/// A run of pages that are shared with the host.
#[derive(Clone, Copy)]
pub struct SharedMemory {
    linear: u64,
    physical: u64,
    bytes: usize,
}

impl SharedMemory {
    /// Describes such pages.
    ///
    /// # Safety
    /// `linear` must be page-aligned, and map `bytes` at `physical` with the C-bit clear for as
    /// long as the value or a part of it is used. Nothing else may live there.
    pub const unsafe fn new(linear: u64, physical: u64, bytes: usize) -> Self {
        Self {
            linear,
            physical,
            bytes,
        }
    }

    /// The linear address of the first page.
    pub const fn linear(&self) -> u64 {
        self.linear
    }

    /// Its guest-physical address.
    pub const fn physical(&self) -> u64 {
        self.physical
    }

    /// The size of the run.
    pub const fn bytes(&self) -> usize {
        self.bytes
    }

    /// A part of the run.
    pub const fn pages(&self, first: usize, count: usize) -> Self {
        assert!((first + count) * 4096 <= self.bytes);
        let offset = first as u64 * 4096;
        Self {
            linear: self.linear + offset,
            physical: self.physical + offset,
            bytes: count * 4096,
        }
    }

    fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.bytes && length <= self.bytes - offset);
        (self.linear + offset as u64) as *mut u8
    }

    /// The aligned word at this offset.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset % 8 == 0);
        // SAFETY: the word is aligned and inside the mapping, and an atomic may change under us.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }
    }

    /// Copies bytes out, each of them once.
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: both sides have that length.
        unsafe {
            crate::libc::opaque_copy(to.as_mut_ptr(), self.pointer(offset, to.len()), to.len())
        };
    }

    /// Copies bytes in.
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: both sides have that length.
        unsafe {
            crate::libc::opaque_copy(self.pointer(offset, from.len()), from.as_ptr(), from.len())
        };
    }
}
