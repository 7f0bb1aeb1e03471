//! Requests through the GHCB page.

use crate::{SharedMemory, msr};
use core::fmt;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use nestedsgx_abi::snp::ghcb::{MAX_PAGE_STATE_ENTRIES, PageState, VERSION, exit, field};
use nestedsgx_abi::snp::{PageSize, pages};

/// The error when the host refuses a request, with the host's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostRefused(pub u64);

impl fmt::Display for HostRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the host refused (code {:#x})", self.0)
    }
}

/// The size of a port access, as `EXIT_INFO_1` has it.
#[derive(Clone, Copy)]
pub enum Width {
    /// 8 bits.
    Byte = 1 << 4,
    /// 16 bits.
    Word = 1 << 5,
    /// 32 bits.
    Long = 1 << 6,
}

/// One vCPU's GHCB at one level.
#[derive(Clone, Copy)]
pub struct Ghcb(SharedMemory);

impl Ghcb {
    /// Uses this page as a GHCB.
    pub const fn new(page: SharedMemory) -> Self {
        Self(page)
    }

    /// Makes the page shared, and registers it. This must come before any request.
    pub fn register(&self) -> Result<(), HostRefused> {
        msr::register(self.0.physical())
    }

    /// Reads what the host left in a [`field`].
    pub fn get(&self, field: usize) -> u64 {
        self.0.word(field).load(Relaxed)
    }

    /// Exits to the host. The error is `EXIT_INFO_2`, when `EXIT_INFO_1` reports one.
    #[inline(always)]
    pub fn request(
        &self,
        code: u64,
        info: [u64; 2],
        fields: &[(usize, u64)],
    ) -> Result<(), HostRefused> {
        // With its size known, no access below needs a check of its own.
        let page = Self(self.0.pages(0, 1));
        let common = [
            (field::EXIT_CODE, code),
            (field::EXIT_INFO_1, info[0]),
            (field::EXIT_INFO_2, info[1]),
        ];
        let mut valid = [0u64; 2];
        let mut put = |&(field, value): &(usize, u64)| {
            page.0.word(field).store(value, Relaxed);
            valid[field / 512] |= 1 << (field / 8 % 64);
        };
        common.iter().for_each(&mut put);
        fields.iter().for_each(put);
        page.set_valid(valid);
        page.0
            .word(field::VERSION_AND_USAGE)
            .store(u64::from(VERSION) << 16, Relaxed);
        msr::exit(page.0.physical());
        // Ring 3 can run `VMGEXIT` too. That must not repeat this request.
        page.set_valid([0; 2]);
        match page.get(field::EXIT_INFO_1) as u32 {
            0 => Ok(()),
            _ => Err(HostRefused(page.get(field::EXIT_INFO_2))),
        }
    }

    #[inline(always)]
    fn set_valid(&self, bitmap: [u64; 2]) {
        self.0.word(field::VALID_BITMAP).store(bitmap[0], Relaxed);
        self.0
            .word(field::VALID_BITMAP + 8)
            .store(bitmap[1], Relaxed);
    }

    /// Reads a port. A refusal reads as all ones, like a port with no device.
    pub fn input(&self, port: u16, width: Width) -> u32 {
        let info = (u64::from(port) << 16) | width as u64 | 1;
        self.request(exit::IOIO, [info, 0], &[])
            .map_or(u32::MAX, |()| self.get(field::RAX) as u32)
    }

    /// Writes a port. A refusal is ignored, like a write to a port with no device.
    pub fn output(&self, port: u16, width: Width, value: u32) {
        let info = (u64::from(port) << 16) | width as u64;
        let _ = self.request(exit::IOIO, [info, 0], &[(field::RAX, value.into())]);
    }

    /// Reads an MSR that the host emulates.
    pub fn read_msr(&self, address: u32) -> Result<u64, HostRefused> {
        self.request(exit::MSR, [0, 0], &[(field::RCX, address.into())])?;
        Ok((self.get(field::RDX) << 32) | (self.get(field::RAX) & 0xffff_ffff))
    }

    /// Writes an MSR that the host emulates.
    pub fn write_msr(&self, address: u32, value: u64) -> Result<(), HostRefused> {
        let fields = [
            (field::RCX, address.into()),
            (field::RAX, value & 0xffff_ffff),
            (field::RDX, value >> 32),
        ];
        self.request(exit::MSR, [1, 0], &fields)
    }

    /// Asks the host to back a page-aligned range with private or shared pages.
    pub fn change_state(&self, range: Range<u64>, state: PageState) -> Result<(), HostRefused> {
        let mut pages = pages(range);
        loop {
            let mut count = 0;
            for (address, size) in pages.by_ref().take(MAX_PAGE_STATE_ENTRIES) {
                count += 1;
                let large = u64::from(size == PageSize::Large);
                let entry = address | ((state as u64) << 52) | (large << 56);
                self.0
                    .word(field::SHARED_BUFFER + count * 8)
                    .store(entry, Relaxed);
            }
            let Some(last) = (count as u64).checked_sub(1) else {
                return Ok(());
            };
            self.0.word(field::SHARED_BUFFER).store(last << 16, Relaxed);
            // The host may return part of the way through, with its place in the header.
            while self.get(field::SHARED_BUFFER) & 0xffff <= last {
                let list = self.0.physical() + field::SHARED_BUFFER as u64;
                self.request(exit::PAGE_STATE_CHANGE, [0, 0], &[(field::SCRATCH, list)])?;
                match self.get(field::EXIT_INFO_2) {
                    0 => {}
                    error => return Err(HostRefused(error)),
                }
            }
        }
    }

    /// Tells the host which VMSA a vCPU has for a level. With `start`, the vCPU runs it at once.
    pub fn set_vmsa(
        &self,
        apic_id: u32,
        vmpl: u8,
        vmsa: u64,
        features: u64,
        start: bool,
    ) -> Result<(), HostRefused> {
        let info = (u64::from(apic_id) << 32) | (u64::from(vmpl) << 16) | u64::from(start);
        self.request(exit::AP_CREATION, [info, vmsa], &[(field::RAX, features)])
    }
}
