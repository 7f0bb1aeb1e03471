//! The ioctls of `nestedsgx_pager.h`.

use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use nestedsgx_abi::protocol::migration::{GROUP, form};
use nestedsgx_driver_client::machine::next_enclave;
use nestedsgx_driver_client::migration::{PagesIoctl, SealedPage as Entry};
use nestedsgx_driver_client::pager::{
    self as ioctl, COPY_ABSENT as ABSENT, COPY_AWAITED as AWAITED, COPY_OBSOLETE as OBSOLETE,
    COPY_REFUSED as REFUSED, FORM_STORED as STORED, PagerInfo,
};
pub use nestedsgx_driver_client::pager::{
    PAGER_BACKLOG as BACKLOG_PAGES, PagerState, SAMPLE_PAGES, Sample,
};
use zerocopy::FromZeros;

use super::{Batch, Device};

/// The name of one sealed copy of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub offset: u64,
    pub tag: [u8; 16],
}

/// None if the driver says that there is no such thing, or no more.
pub(super) fn found<T>(result: Result<T, impl Into<anyhow::Error>>) -> Result<Option<T>> {
    let error = match result {
        Ok(value) => return Ok(Some(value)),
        Err(error) => error.into(),
    };
    match error.downcast_ref().and_then(io::Error::raw_os_error) {
        Some(libc::ENOENT) => Ok(None),
        _ => Err(error),
    }
}

impl Device {
    /// The PID of an enclave's process.
    pub fn owner_of(&self, enclave: u64) -> Option<u32> {
        let info = next_enclave(&self.0, enclave.checked_sub(1)?).ok()??;
        (info.id == enclave).then_some(info.pid)
    }
}

fn name(&Entry { offset, tag, .. }: &Entry) -> Name {
    Name { offset, tag }
}

fn has_content(entry: &Entry) -> bool {
    entry.status == 0 && entry.form & form::ZERO == 0
}

impl Batch {
    /// The copies that have content.
    pub fn copies(&self) -> Vec<(Name, &[u8])> {
        let all = self.entries.iter().zip(&self.pages);
        let copies = all.filter(|(entry, _)| has_content(entry));
        copies
            .map(|(entry, page)| (name(entry), &page.0[..]))
            .collect()
    }

    /// Says of the copies at these offsets that a sub-host has them.
    pub fn mark_stored(&mut self, is_stored: impl Fn(u64) -> bool) {
        for entry in &mut self.entries {
            if has_content(entry) && is_stored(entry.offset) {
                entry.form |= STORED;
            }
        }
    }

    pub fn obsolete(&self) -> impl Iterator<Item = Name> {
        let obsolete = self.entries.iter().filter(|entry| entry.status == OBSOLETE);
        obsolete.map(name)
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
    pub fn open(enclave: u64) -> Result<Option<Self>> {
        Ok(found(ioctl::OPEN_PAGER.open(Device::open()?.0, enclave))?.map(Self))
    }

    fn transfer(&self, request: PagesIoctl, batch: &mut Batch) -> Result<bool> {
        Ok(found(batch.transfer(&self.0, request, None))?.is_some())
    }

    fn await_entries(&self, request: PagesIoctl, batch: &mut Batch) -> Result<bool> {
        batch.entries.resize(GROUP as usize, Entry::new_zeroed());
        self.transfer(request, batch)
    }

    /// Waits for copies to fetch. With each comes whether somebody is waiting for it.
    pub fn wanted(&self, batch: &mut Batch) -> Result<Option<Vec<(Name, bool)>>> {
        let is_needed = self.await_entries(ioctl::PAGER_WANTED, batch)?;
        let wanted = |entry: &Entry| (name(entry), entry.status == AWAITED);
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
        let is_alive = self.transfer(ioctl::PAGER_SUPPLY, batch)?;
        let outcome = |entry: &Entry| match entry.status {
            ABSENT => Fetched::Absent,
            REFUSED => Fetched::Refused,
            _ => Fetched::Taken,
        };
        Ok(is_alive.then(|| batch.entries.iter().map(outcome).collect()))
    }

    /// Waits for copies to store or to delete.
    pub fn take(&self, batch: &mut Batch) -> Result<bool> {
        self.await_entries(ioctl::PAGER_TAKE, batch)
    }

    /// Says that the sub-hosts have acknowledged those.
    pub fn stored(&self, batch: &mut Batch) -> Result<bool> {
        self.transfer(ioctl::PAGER_STORED, batch)
    }

    pub fn info(&self) -> Result<Option<PagerInfo>> {
        found(ioctl::PAGER_INFO.get(&self.0))
    }

    pub fn needs_store(&self) -> Result<bool> {
        let state = self.info()?.map(|info| info.state());
        Ok(matches!(
            state,
            Some(PagerState::Split | PagerState::Gathering)
        ))
    }

    pub fn gather(&self) -> Result<()> {
        match ioctl::PAGER_GATHER.get(&self.0) {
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
        found(ioctl::PAGER_LOSE.call(&self.0, text)).map(drop)
    }
}
