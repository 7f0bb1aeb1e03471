//! The hardware under the monitor.

use crate::boot::firmware;
use crate::cpu::Cpu;
use crate::{paging, ring3};
use core::sync::atomic::{AtomicU64, Ordering};
use nestedsgx_abi::protocol::Context;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_ghcb::opaque_copy;
use nestedsgx_monitor::Platform;
use nestedsgx_monitor::platform::{
    Event, GuestAddress, NoEntropy, NotGuestMemory, PrivateAddress, XsaveArea,
};

/// The monitor has no `unsafe` code. This check keeps its mistakes inside its own regions too.
fn private(at: PrivateAddress, length: usize) -> *mut u8 {
    let layout = &firmware().layout;
    let inside = (layout.tables.start..=layout.epc.end).contains(&at.0)
        && length as u64 <= layout.epc.end - at.0;
    assert!(inside, "the monitor reached outside its memory");
    paging::direct(at.0) as *mut u8
}

fn word(at: PrivateAddress) -> &'static AtomicU64 {
    assert!(at.0 % 8 == 0);
    // SAFETY: the word is aligned, mapped for good, and part of no Rust object.
    unsafe { AtomicU64::from_ptr(private(at, 8).cast()) }
}

/// `RDRAND` may run dry for a moment. AMD and Intel both advise ten tries.
fn random_word() -> Option<u64> {
    (0..10).find_map(|_| {
        let mut word = 0;
        // SAFETY: the boot has checked that the processor has the instruction.
        (unsafe { core::arch::x86_64::_rdrand64_step(&mut word) } == 1).then_some(word)
    })
}

impl Platform for Cpu {
    fn read(&self, from: PrivateAddress, to: &mut [u8]) {
        // SAFETY: both sides have that length, and the copy reads each byte once.
        unsafe { opaque_copy(to.as_mut_ptr(), private(from, to.len()), to.len()) };
    }

    fn write(&self, to: PrivateAddress, from: &[u8]) {
        // SAFETY: both sides have that length, and the destination is part of no Rust object.
        unsafe { opaque_copy(private(to, from.len()), from.as_ptr(), from.len()) };
    }

    fn zero_page(&self, page: PrivateAddress) {
        // SAFETY: the page is part of no Rust object.
        unsafe { private(page, PAGE as usize).write_bytes(0, PAGE as usize) };
    }

    fn load(&self, at: PrivateAddress) -> u64 {
        word(at).load(Ordering::Acquire)
    }

    fn store(&self, at: PrivateAddress, value: u64) {
        word(at).store(value, Ordering::Release);
    }

    fn compare_exchange(&self, at: PrivateAddress, old: u64, new: u64) -> bool {
        word(at)
            .compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst)
            .is_ok()
    }

    fn guest_owns(&self, page: GuestAddress) -> bool {
        firmware().guest.owns(page.0)
    }

    fn read_guest(&self, from: GuestAddress, to: &mut [u8]) -> Result<(), NotGuestMemory> {
        firmware()
            .guest
            .read(self, from.0, to)
            .or(Err(NotGuestMemory))
    }

    fn write_guest(&self, to: GuestAddress, from: &[u8]) -> Result<(), NotGuestMemory> {
        firmware()
            .guest
            .write(self, to.0, from)
            .or(Err(NotGuestMemory))
    }

    fn compare_exchange_guest(
        &self,
        at: GuestAddress,
        old: u64,
        new: u64,
    ) -> Result<u64, NotGuestMemory> {
        firmware()
            .guest
            .compare_exchange(self, at.0, old, new)
            .or(Err(NotGuestMemory))
    }

    fn encryption_mask(&self) -> u64 {
        paging::encryption_mask()
    }

    fn map_firmware(&self, root: PrivateAddress) {
        for (index, entry) in paging::upper_half() {
            self.store(PrivateAddress(root.0 + 8 * index as u64), entry);
        }
    }

    fn flush_tlbs(&self) {
        paging::flush_all();
    }

    fn begin_slice(&self) {
        self.timer
            .begin_slice(firmware().guest.vcpu(self.index).generation());
    }

    fn run(
        &self,
        root: PrivateAddress,
        xfrm: u64,
        context: &mut Context,
        xsave: &mut XsaveArea,
    ) -> Event {
        // SAFETY: the monitor began the table with `map_firmware`, and fills its lower half only
        // with the EPC and with pages that the guest owns.
        unsafe { ring3::run(&self.timer, self.xcr0, root.0, xfrm, context, xsave) }
    }

    fn random(&self, bytes: &mut [u8]) -> Result<(), NoEntropy> {
        for chunk in bytes.chunks_mut(8) {
            chunk.copy_from_slice(&random_word().ok_or(NoEntropy)?.to_le_bytes()[..chunk.len()]);
        }
        Ok(())
    }
}
