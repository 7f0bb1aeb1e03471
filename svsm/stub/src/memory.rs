//! Validating the guest's RAM through the firmware, and handing it out.

use core::arch::asm;
use core::ops::Range;
use nestedsgx_abi::snp::ghcb::{PageState, msr as ghcb_msr};
use nestedsgx_abi::snp::svsm::{ListHeader, PvalidateEntry, call, status};
use nestedsgx_abi::snp::{PAGE, PageSize, pages};
use nestedsgx_ghcb::{Ghcb, SharedMemory, msr};
use nestedsgx_svsm_core::launch::{FIXED, GUEST_BOOT, GUEST_CALLING_AREA, STUB_SHARED};
use nestedsgx_svsm_core::memory_map::MemoryMap;

/// Linux gets none of this as RAM. It does search the part above `VIDEO`, as private memory.
pub const LEGACY: Range<u64> = 0xa_0000..0x10_0000;
const VIDEO: Range<u64> = 0xa_0000..0xc_0000;
/// Nothing is loaded below this.
pub const LOWEST: u64 = 16 << 20;

const SHARED_PAGES: usize = ((STUB_SHARED.end - STUB_SHARED.start) / PAGE) as usize;
// SAFETY: `entry.s` maps it so, and nothing is put there before `stop_sharing`.
const SHARED: SharedMemory = unsafe {
    SharedMemory::new(
        (512 << 30) + STUB_SHARED.start,
        STUB_SHARED.start,
        SHARED_PAGES * 4096,
    )
};
pub const GHCB: Ghcb = Ghcb::new(SHARED.pages(0, 1));
pub const BUFFER: SharedMemory = SHARED.pages(1, SHARED_PAGES - 1);

/// The calling area, whose buffer holds the list of a `PVALIDATE` call.
#[repr(C)]
struct CallingArea {
    pending: u64,
    header: ListHeader,
    entries: [u64; 510],
}

fn change_state(range: Range<u64>, state: PageState) {
    GHCB.change_state(range.clone(), state)
        .unwrap_or_else(|refusal| fatal!("cannot make {range:#x?} {state:?}: {refusal}"));
}

fn buffer_range() -> Range<u64> {
    BUFFER.physical()..STUB_SHARED.end
}

pub fn share() {
    if GHCB.register().is_err() {
        msr::terminate();
    }
    change_state(buffer_range(), PageState::Shared);
}

/// Turns the shared pages into RAM. There is no log after this.
pub fn stop_sharing() {
    change_state(buffer_range(), PageState::Private);
    if msr::change_state(STUB_SHARED.start, PageState::Private).is_err()
        || validate(&mut pages(STUB_SHARED)).is_err()
    {
        msr::terminate();
    }
}

pub fn validate_all(ram: &MemoryMap) {
    for range in ram
        .without(&VIDEO)
        .without(&GUEST_BOOT)
        .without(&STUB_SHARED)
        .ranges()
    {
        validate_range(range);
    }
}

pub fn validate_range(range: Range<u64>) {
    change_state(range.clone(), PageState::Private);
    validate(&mut pages(range.clone()))
        .unwrap_or_else(|status| fatal!("cannot validate {range:#x?}: status {status:#x}"));
}

/// This is the stub's last call.
pub fn move_calling_area(page: u64) {
    // SAFETY: the firmware clears the first word of the page, which holds nothing yet.
    match unsafe { call_firmware(call::REMAP_CA, page) } {
        status::SUCCESS => {}
        status => fatal!("cannot move the calling area to {page:#x}: status {status:#x}"),
    }
}

fn validate(pages: &mut dyn Iterator<Item = (u64, PageSize)>) -> Result<(), u32> {
    let mut entries = [0; 510];
    loop {
        let mut count = 0;
        for (slot, (address, size)) in entries.iter_mut().zip(&mut *pages) {
            *slot = PvalidateEntry {
                address,
                size,
                validate: true,
                ignore_unchanged: false,
            }
            .encode();
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        let mut next = 0;
        while next < count {
            let result;
            (result, next) = call_pvalidate(&entries, next, count);
            match (
                result,
                entries
                    .get(usize::from(next))
                    .copied()
                    .and_then(PvalidateEntry::decode),
            ) {
                (status::SUCCESS, _) => {}
                // The host backs this one with small pages.
                (
                    status::FAIL_SIZEMISMATCH,
                    Some(PvalidateEntry {
                        address,
                        size: PageSize::Large,
                        ..
                    }),
                ) => {
                    validate(&mut (0..512).map(|index| (address + index * PAGE, PageSize::Small)))?;
                    next += 1;
                }
                _ => return Err(result),
            }
        }
    }
}

/// Gives the status, and the index of the first entry that was not done.
fn call_pvalidate(entries: &[u64; 510], next: u16, count: u16) -> (u32, u16) {
    let area = GUEST_CALLING_AREA as *mut CallingArea;
    let header = ListHeader {
        entries: count,
        next,
        reserved: 0,
    };
    // SAFETY: the page is the calling area and nothing else. The firmware changes only it and the
    // pages in the list, which hold nothing yet.
    unsafe {
        area.write(CallingArea {
            pending: 0,
            header,
            entries: *entries,
        });
        let result = call_firmware(call::PVALIDATE, &raw const (*area).header as u64);
        (result, (*area).header.next)
    }
}

/// Makes a call of the core protocol, and gives its status.
///
/// # Safety
/// No Rust object may live in the memory that the call changes.
unsafe fn call_firmware(number: u32, rcx: u64) -> u32 {
    let pending = GUEST_CALLING_AREA as *mut u64;
    let mut result = 0;
    // SAFETY: the page is the calling area, and the firmware changes only the registers named here.
    unsafe {
        pending.write_volatile(1);
        // The host may come back without having run the firmware.
        while pending.read_volatile() != 0 {
            asm!("wrmsr", in("ecx") ghcb_msr::ADDRESS, in("eax") ghcb_msr::RUN_VMPL as u32, in("edx") 0);
            asm!("rep vmmcall", inout("eax") number => result, inout("rcx") rcx => _,
                out("rdx") _, out("r8") _, out("r9") _);
        }
    }
    result
}

/// Hands out validated, zeroed RAM below 4 GiB.
pub struct Allocator(MemoryMap);

impl Allocator {
    pub fn new(ram: &MemoryMap) -> Self {
        Self(
            ram.without(&(0..LOWEST))
                .without(&FIXED)
                .without(&(4 << 30..u64::MAX)),
        )
    }

    pub fn at(&mut self, purpose: &str, place: Range<u64>) -> &'static mut [u8] {
        let bytes = place.end - place.start;
        if !self.0.contains(&place) {
            self.exhausted(purpose, bytes);
        }
        self.0 = self.0.without(&place);
        // SAFETY: the range is mapped and validated, and has just left the free list.
        unsafe { core::slice::from_raw_parts_mut(place.start as *mut u8, bytes as usize) }
    }

    pub fn highest(&mut self, purpose: &str, bytes: usize) -> &'static mut [u8] {
        let rounded = (bytes as u64).next_multiple_of(PAGE);
        let place = self
            .0
            .highest_fit(rounded, PAGE)
            .unwrap_or_else(|| self.exhausted(purpose, rounded));
        &mut self.at(purpose, place)[..bytes]
    }

    fn exhausted(&self, purpose: &str, bytes: u64) -> ! {
        fatal!(
            "no room for {purpose} ({} MiB) in the {} MiB that are free below 4 GiB; give the VM more memory or a smaller EPC",
            bytes.div_ceil(1 << 20),
            self.0.bytes() >> 20,
        )
    }
}
