//! The ioctls of `nestedsgx_pager.h`.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Result, bail};
use nestedsgx_abi::protocol::migration::{GROUP, form};
use nestedsgx_abi::protocol::split;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::enclave::Entry;
use super::{Batch, Device, Enclave, PAGE, READ, WRITE, ioctl};
use crate::split::Name;

/// In a form: a sub-host has the page's content.
pub const STORED: u64 = 0x10000;
/// How many evicted pages may wait for a pager before their enclave must.
pub const BACKLOG_PAGES: u64 = 2048;
pub const SAMPLE_PAGES: usize = split::SAMPLE_PAGES as usize;

const AWAITED: u32 = 1;
const ABSENT: u32 = 2;
const REFUSED: u32 = 3;
const OBSOLETE: u32 = 4;

/// None if the driver says that there is no such thing, or no more.
fn found<T>(result: Result<T, impl Into<anyhow::Error>>) -> Result<Option<T>> {
    let error = match result {
        Ok(value) => return Ok(Some(value)),
        Err(error) => error.into(),
    };
    match error.downcast_ref().and_then(io::Error::raw_os_error) {
        Some(libc::ENOENT) => Ok(None),
        Some(libc::ENOTTY | libc::EOPNOTSUPP) => {
            bail!("the driver or the firmware is too old to split an enclave")
        }
        _ => Err(error),
    }
}

/// A bit for each page of the block at `offset`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Sample {
    pub offset: u64,
    pub present: [u8; SAMPLE_PAGES / 8],
    pub resident: [u8; SAMPLE_PAGES / 8],
    pub used: [u8; SAMPLE_PAGES / 8],
}

impl Sample {
    pub fn end(&self) -> u64 {
        self.offset + split::SAMPLE_PAGES * PAGE
    }
}

impl Enclave {
    /// Of the first block from `offset` on that has pages.
    pub fn sample_use(&self, offset: u64) -> Result<Option<Sample>> {
        let mut sample = Sample::new_zeroed();
        sample.offset = offset;
        // SAFETY: it holds no address.
        let result = unsafe { ioctl(&self.0, READ | WRITE, 0xd1, &mut sample) };
        Ok(found(result)?.map(|_| sample))
    }
}

impl Device {
    /// The PID of an enclave's process.
    pub fn owner_of(&self, enclave: u64) -> Option<u32> {
        let mut info = [0_u64; 32];
        info[0] = enclave.checked_sub(1)?;
        // SAFETY: it holds no address that the driver uses.
        unsafe { ioctl(&self.0, READ | WRITE, 0x82, &mut info) }.ok()?;
        (info[0] == enclave).then_some(info[1] as u32)
    }
}

impl Entry {
    fn name(&self) -> Name {
        Name {
            offset: self.offset,
            tag: self.tag,
        }
    }

    fn has_content(&self) -> bool {
        self.status == 0 && self.form & form::ZERO == 0
    }
}

impl Batch {
    /// The copies that have content.
    pub fn copies(&self) -> Vec<(Name, &[u8])> {
        let all = self.entries.iter().zip(&self.pages);
        let copies = all.filter(|(entry, _)| entry.has_content());
        copies
            .map(|(entry, page)| (entry.name(), &page.0[..]))
            .collect()
    }

    /// Says of the copies at these offsets that a sub-host has them.
    pub fn mark_stored(&mut self, is_stored: impl Fn(u64) -> bool) {
        for entry in &mut self.entries {
            if entry.has_content() && is_stored(entry.offset) {
                entry.form |= STORED;
            }
        }
    }

    pub fn obsolete(&self) -> impl Iterator<Item = Name> {
        let obsolete = self.entries.iter().filter(|entry| entry.status == OBSOLETE);
        obsolete.map(Entry::name)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PagerState {
    Split,
    Gathering,
    Gathered,
    Lost,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct PagerInfo {
    state: u64,
    pub far: u64,
    pub backlog: u64,
    pub fetched: u64,
    pub refused: u64,
    pub written: u64,
    pub kept: u64,
    pub zero: u64,
    reserved: [u64; 8],
}

impl PagerInfo {
    pub fn state(&self) -> PagerState {
        match self.state {
            0 => PagerState::Split,
            1 => PagerState::Gathering,
            2 => PagerState::Gathered,
            _ => PagerState::Lost,
        }
    }
}

/// What became of a page that was wanted.
#[derive(Clone, Copy)]
pub enum Fetched {
    Taken,
    Absent,
    Refused,
}

/// It does not keep its enclave alive. `None` or `false` says that the enclave is gone, or needs
/// no store any more.
pub struct Pager(OwnedFd);

impl Pager {
    pub fn open(mut enclave: u64) -> Result<Option<Self>> {
        // SAFETY: it holds no address.
        let file = unsafe { ioctl(Device::open()?.0, WRITE, 0xd0, &mut enclave) };
        // SAFETY: this ioctl returns a new descriptor.
        Ok(found(file)?.map(|file| Self(unsafe { OwnedFd::from_raw_fd(file) })))
    }

    fn transfer(&self, number: u32, batch: &mut Batch) -> Result<bool> {
        Ok(found(batch.transfer(&self.0, number, None))?.is_some())
    }

    fn await_entries(&self, number: u32, batch: &mut Batch) -> Result<bool> {
        batch.entries.resize(GROUP as usize, Entry::new_zeroed());
        self.transfer(number, batch)
    }

    /// Waits for copies to fetch. With each comes whether somebody is waiting for it.
    pub fn wanted(&self, batch: &mut Batch) -> Result<Option<Vec<(Name, bool)>>> {
        let is_needed = self.await_entries(0xd2, batch)?;
        let wanted = |entry: &Entry| (entry.name(), entry.status == AWAITED);
        Ok(is_needed.then(|| batch.entries.iter().map(wanted).collect()))
    }

    /// Hands in what was found for each of those.
    pub fn supply(
        &self,
        batch: &mut Batch,
        copies: &[Option<Vec<u8>>],
    ) -> Result<Option<Vec<Fetched>>> {
        for ((entry, page), copy) in batch.entries.iter_mut().zip(&mut batch.pages).zip(copies) {
            match copy {
                Some(copy) if copy.len() == page.0.len() => page.0.copy_from_slice(copy),
                Some(_) => entry.status = REFUSED,
                None => entry.status = ABSENT,
            }
        }
        let is_alive = self.transfer(0xd3, batch)?;
        let outcome = |entry: &Entry| match entry.status {
            ABSENT => Fetched::Absent,
            REFUSED => Fetched::Refused,
            _ => Fetched::Taken,
        };
        Ok(is_alive.then(|| batch.entries.iter().map(outcome).collect()))
    }

    /// Waits for copies to store or to delete.
    pub fn take(&self, batch: &mut Batch) -> Result<bool> {
        self.await_entries(0xd4, batch)
    }

    /// Says that the sub-hosts have acknowledged those.
    pub fn stored(&self, batch: &mut Batch) -> Result<bool> {
        self.transfer(0xd5, batch)
    }

    pub fn info(&self) -> Result<Option<PagerInfo>> {
        let mut info = PagerInfo::new_zeroed();
        // SAFETY: it holds no address.
        let result = unsafe { ioctl(&self.0, READ, 0xd6, &mut info) };
        Ok(found(result)?.map(|_| info))
    }

    pub fn needs_store(&self) -> Result<bool> {
        let state = self.info()?.map(|info| info.state());
        Ok(matches!(
            state,
            Some(PagerState::Split | PagerState::Gathering)
        ))
    }

    pub fn gather(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        match unsafe { ioctl(&self.0, 0, 0xd7, &mut ()) } {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                bail!("the enclave is still arriving: see `nestedsgx migrate --status`")
            }
            result => found(result).map(drop),
        }
    }

    pub fn lose(&self, cause: &str) -> Result<()> {
        let mut text = [0_u8; 256];
        for (to, from) in text.iter_mut().zip(cause.bytes()) {
            *to = from;
        }
        // SAFETY: it holds no address.
        found(unsafe { ioctl(&self.0, WRITE, 0xd8, &mut text) }).map(drop)
    }
}
