//! `nestedsgx_pager.h`: keeping an enclave's evicted pages outside this machine.

use zerocopy::{FromBytes, IntoBytes};

use crate::ioctl::{NONE, READ, WRITE};
use crate::migration::PagesIoctl;
use crate::{Ioctl, Opener};

pub const OPEN_PAGER: Opener<u64> = Opener::new(0xd0);
pub const SAMPLE_USE: Ioctl<Sample> = Ioctl::new(READ | WRITE, 0xd1);
pub const PAGER_WANTED: PagesIoctl = PagesIoctl::new(0xd2);
pub const PAGER_SUPPLY: PagesIoctl = PagesIoctl::new(0xd3);
pub const PAGER_TAKE: PagesIoctl = PagesIoctl::new(0xd4);
pub const PAGER_STORED: PagesIoctl = PagesIoctl::new(0xd5);
pub const PAGER_INFO: Ioctl<PagerInfo> = Ioctl::new(READ, 0xd6);
pub const PAGER_GATHER: Ioctl<()> = Ioctl::new(NONE, 0xd7);
pub const PAGER_LOSE: Ioctl<[u8; 256]> = Ioctl::new(WRITE, 0xd8);

pub const FORM_STORED: u64 = 0x10000;
pub const COPY_AWAITED: u32 = 1;
pub const COPY_ABSENT: u32 = 2;
pub const COPY_REFUSED: u32 = 3;
pub const COPY_OBSOLETE: u32 = 4;
pub const PAGER_BACKLOG: u64 = 2048;
pub const SAMPLE_PAGES: usize = 4096;

/// Whether an enclave still needs its pager's store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PagerState {
    Split = 0,
    Gathering = 1,
    Gathered = 2,
    Lost = 3,
}

/// A split enclave's state and counts, in pages.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct PagerInfo {
    pub state: u64,
    pub far: u64,
    pub backlog: u64,
    pub fetched: u64,
    pub refused: u64,
    pub written: u64,
    pub kept: u64,
    pub zero: u64,
    pub reserved: [u64; 8],
}

impl PagerInfo {
    /// The field `state`, as an enum.
    pub fn state(&self) -> PagerState {
        use PagerState::*;
        let mut known = [Split, Gathering, Gathered].into_iter();
        let state = known.find(|&state| state as u64 == self.state);
        state.unwrap_or(Lost)
    }
}

/// The use of the block of pages at `offset`, with a bit for each page.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Sample {
    pub offset: u64,
    pub present: [u8; SAMPLE_PAGES / 8],
    pub resident: [u8; SAMPLE_PAGES / 8],
    pub used: [u8; SAMPLE_PAGES / 8],
}

impl Sample {
    /// The offset after the block.
    pub fn end(&self) -> u64 {
        self.offset + SAMPLE_PAGES as u64 * 4096
    }
}
