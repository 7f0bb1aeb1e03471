//! The monitor's two regions.
//!
//! The monitor has no `unsafe` code. The checks here keep its mistakes inside its own regions too.

use crate::guarded::{Outcome, guarded_copy, guarded_zero};
use crate::paging;
use core::arch::asm;
use core::sync::atomic::AtomicU64;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_ghcb::opaque_copy;
use nestedsgx_monitor::platform::PrivateAddress;
use nestedsgx_svsm_core::layout::Layout;

/// The longest copy that is made in place, a word at a time. It fits a TCS.
const SHORT: usize = 72;
/// The shortest that is made with AVX.
const LONG: usize = 512;

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// The tables and the EPC, which are mapped for good and hold no Rust object.
pub struct PrivateMemory {
    start: u64,
    linear: u64,
    bytes: u64,
    words: u64,
    /// From below this offset, a short copy stays inside.
    roomy: u64,
}

#[cold]
fn outside() -> ! {
    panic!("the monitor reached outside its memory")
}

/// The regions are the firmware's own memory.
fn must(outcome: Outcome) {
    if outcome.value().is_err() {
        fatal!("the host took away a page of the monitor's");
    }
}

impl PrivateMemory {
    pub const NONE: Self = Self {
        start: 0,
        linear: 8,
        bytes: 0,
        words: 0,
        roomy: 0,
    };

    pub fn of(layout: &Layout) -> Self {
        let (start, bytes) = (layout.tables.start, layout.epc.end - layout.tables.start);
        Self {
            start,
            linear: paging::direct(start),
            bytes,
            words: bytes / 8,
            roomy: bytes.saturating_sub(SHORT as u64),
        }
    }

    #[inline(always)]
    fn pointer(&self, at: PrivateAddress, length: usize) -> *mut u8 {
        let offset = at.0.wrapping_sub(self.start);
        if length > SHORT || offset >= self.roomy {
            self.check(offset, length);
        }
        (self.linear + offset) as *mut u8
    }

    #[cold]
    fn check(&self, offset: u64, length: usize) {
        if offset
            .checked_add(length as u64)
            .is_none_or(|end| end > self.bytes)
        {
            outside();
        }
    }

    #[inline(always)]
    pub fn word(&self, at: PrivateAddress) -> &AtomicU64 {
        // The rotation turns an offset that is not aligned into one that is too large.
        let index = at.0.wrapping_sub(self.start).rotate_right(3);
        if index >= self.words {
            outside();
        }
        // SAFETY: the word is aligned and inside the regions.
        unsafe { AtomicU64::from_ptr((self.linear as *mut u64).add(index as usize)) }
    }

    #[inline(always)]
    pub fn read(&self, from: PrivateAddress, to: &mut [u8]) {
        // SAFETY: both sides have that length.
        unsafe {
            copy_once(
                to.as_mut_ptr(),
                self.pointer(from, to.len()),
                to.len(),
                true,
            )
        };
    }

    #[inline(always)]
    pub fn write(&self, to: PrivateAddress, from: &[u8]) {
        // SAFETY: both sides have that length.
        unsafe {
            copy_once(
                self.pointer(to, from.len()),
                from.as_ptr(),
                from.len(),
                false,
            )
        };
    }

    pub fn zero_page(&self, page: PrivateAddress) {
        assert!(page.0 % PAGE == 0);
        // SAFETY: the page is aligned, and inside the regions.
        must(unsafe { guarded_zero(self.pointer(page, PAGE as usize) as u64, PAGE) });
    }
}

/// An enclave may be using its side, so each byte is copied for good here, and the compiler assumes
/// nothing about it. `reading` says that this side is the source.
///
/// # Safety
/// Both sides must be valid for `length` bytes, and apart.
#[inline(always)]
unsafe fn copy_once(to: *mut u8, from: *const u8, length: usize, reading: bool) {
    /// # Safety
    /// As above, for one `T`.
    #[inline(always)]
    unsafe fn one<T: Copy>(to: *mut u8, from: *const u8, reading: bool) {
        let (to, from) = (to.cast::<Unaligned<T>>(), from.cast::<Unaligned<T>>());
        // SAFETY: left to the caller. The type asks for no alignment.
        unsafe {
            match reading {
                true => to.write(from.read_volatile()),
                false => to.write_volatile(from.read()),
            }
        }
    }

    // SAFETY: left to the caller. Every part lies within `length`.
    unsafe {
        match length {
            4 => one::<u32>(to, from, reading),
            ..=SHORT if length % 8 == 0 => {
                for word in 0..length / 8 {
                    let (to, from) = (to.add(8 * word), from.add(8 * word));
                    if reading {
                        one::<u64>(to, from, true);
                    } else {
                        // A volatile write of an unaligned word would go by way of the stack.
                        let value = from.cast::<u64>().read_unaligned();
                        asm!("mov [{}], {}", in(reg) to, in(reg) value, options(nostack, preserves_flags));
                    }
                }
            }
            LONG.. => must(guarded_copy(to as u64, from as u64, length)),
            _ => opaque_copy(to, from, length),
        }
    }
}
