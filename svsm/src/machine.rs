//! The hardware under the core protocol.

use crate::boot::{block, firmware};
use crate::cpu::Cpu;
use crate::guarded::{
    guarded_change_bits, guarded_copy, guarded_exchange, guarded_load, guarded_load_call,
    guarded_pvalidate, guarded_rmpadjust, guarded_store, guarded_store_call, guarded_zero,
};
use crate::paging::{self, direct};
use crate::speculation::checked;
use core::ops::Range;
use nestedsgx_abi::snp::{PAGE, PageSize};
use nestedsgx_svsm_core::machine::{Access, Failure, Fault, Machine, NoSuchVcpu};

/// # Safety
/// The page must hold nothing that is in use, and no other page may be validated at its address.
pub unsafe fn pvalidate(page: u64, size: PageSize, validate: bool) -> Result<(), Failure> {
    // SAFETY: left to the caller.
    unsafe { guarded_pvalidate(direct(page), size as u32, validate.into()) }.instruction_result()
}

/// # Safety
/// The page must hold nothing of the firmware's that the level could then read, write or run.
pub unsafe fn rmpadjust(
    page: u64,
    size: PageSize,
    vmpl: u8,
    access: Access,
) -> Result<(), Failure> {
    let attributes = match access {
        Access::None => 0,
        Access::Full => 0xf << 8,
        Access::Vmsa => (1 << 16) | (1 << 8),
        Access::FirmwareVmsa => 1 << 16,
    };
    // SAFETY: left to the caller.
    unsafe { guarded_rmpadjust(direct(page), size as u32, attributes | u64::from(vmpl)) }
        .instruction_result()
}

/// As [`direct`], in a form that fields of one page can share.
#[inline(always)]
fn field(at: u64) -> u64 {
    direct(at - at % PAGE).wrapping_add(at % PAGE)
}

/// Only `Guest` calls these methods, and only for pages that its record gives to the guest. No
/// Rust object lives in such a page.
impl Machine for Cpu {
    fn pvalidate(&self, page: u64, size: PageSize, validate: bool) -> Result<(), Failure> {
        // SAFETY: the page is the guest's, and the record knows whether it is validated.
        unsafe { pvalidate(page, size, validate) }
    }

    fn rmpadjust(
        &self,
        page: u64,
        size: PageSize,
        vmpl: u8,
        access: Access,
    ) -> Result<(), Failure> {
        // SAFETY: the page is the guest's.
        unsafe { rmpadjust(page, size, vmpl, access) }
    }

    #[inline(always)]
    fn read(&self, from: u64, to: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the source is the guest's, and the slice has that length.
        unsafe { guarded_copy(to.as_mut_ptr() as u64, checked(from), to.len()) }
            .value()
            .map(drop)
    }

    #[inline(always)]
    fn write(&self, to: u64, from: &[u8]) -> Result<(), Fault> {
        // SAFETY: the destination is the guest's, and the slice has that length.
        unsafe { guarded_copy(checked(to), from.as_ptr() as u64, from.len()) }
            .value()
            .map(drop)
    }

    fn zero(&self, page: u64, size: PageSize) -> Result<(), Fault> {
        // SAFETY: the page is the guest's.
        unsafe { guarded_zero(direct(page), size.bytes()) }
            .value()
            .map(drop)
    }

    #[inline(always)]
    fn load(&self, at: u64) -> Result<u64, Fault> {
        // SAFETY: the word is the guest's.
        unsafe { guarded_load(checked(at)) }
    }

    #[inline(always)]
    fn store(&self, at: u64, value: u64) -> Result<(), Fault> {
        // SAFETY: the word is the guest's.
        unsafe { guarded_store(direct(at), value) }
    }

    #[inline(always)]
    fn compare_exchange(&self, at: u64, old: u64, new: u64) -> Result<u64, Fault> {
        // SAFETY: the word is the guest's.
        unsafe { guarded_exchange(checked(at), old, new) }
    }

    #[inline(always)]
    fn change_bits(&self, at: u64, bits: u64, set: bool) -> Result<(), Fault> {
        // SAFETY: the word is the guest's.
        unsafe { guarded_change_bits(field(at), bits, set) }
    }

    #[inline(always)]
    fn load_call(&self, vmsa: u64) -> Result<[u64; 5], Fault> {
        // SAFETY: the page is the guest's.
        unsafe { guarded_load_call(direct(vmsa)) }
    }

    #[inline(always)]
    fn store_call(&self, vmsa: u64, values: [u64; 5]) -> Result<(), Fault> {
        // SAFETY: the page is the guest's.
        unsafe { guarded_store_call(direct(vmsa), values) }
    }

    fn flush_tlbs(&self) {
        paging::flush_all();
    }

    fn withdraw_from_enclaves(&self, pages: Range<u64>) {
        firmware().monitor.forget_guest_pages(self, pages);
    }

    fn start_vcpu(&self, index: usize, apic_id: u32) -> Result<(), NoSuchVcpu> {
        self.start(index, block(&firmware().layout, index), apic_id)
            .or(Err(NoSuchVcpu))
    }
}
