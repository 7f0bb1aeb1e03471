//! An enclave's sealed pages, on their way out or in.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use nestedsgx_abi::protocol::migration::{Changes, GROUP};
use nestedsgx_driver_client::machine::{ENCLAVE_INFO, EnclaveInfo};
use nestedsgx_driver_client::migration::{self as ioctl, Group, PageRange, SealedPage as Entry};
use nestedsgx_driver_client::pager::{SAMPLE_USE, Sample};
use serde::{Deserialize, Serialize};
use zerocopy::FromZeros;

use super::pager::found;
use super::{Batch, explained, refusal};

pub const PAGE: u64 = 4096;
pub const GROUP_BYTES: u64 = GROUP * PAGE;
/// In a demand: the page's group must be learned first.
pub const UNLEARNED: u64 = ioctl::DEMAND_UNLEARNED;

/// A bit for each page of a group.
pub type Missing = [u64; GROUP as usize / 64];

#[derive(Deserialize, Serialize)]
pub struct Demands {
    /// Of the pages that threads wait for.
    pub offsets: Vec<u64>,
    /// Whether the enclave no longer needs its source.
    pub arrived: bool,
}

/// An enclave in a session. Its descriptor polls as `POLLPRI` while there is a demand to report.
pub trait Enclave: AsFd + Send + Sync {
    fn info(&self) -> Result<EnclaveInfo>;
    /// Returns the offsets of the pages that have changed in a stretch from `offset` on, and its end.
    fn changes(&self, offset: u64) -> Result<(Vec<u64>, u64)>;
    /// Seals those of these pages that it can now: at most as many as the batch has room for.
    fn try_export(&self, offsets: &[u64], batch: &mut Batch) -> Result<()>;
    /// Returns the first group from `group` on that may have pages, and what `learn` takes for it.
    fn describe(&self, group: u64) -> Result<(u64, Vec<u8>)>;
    fn import(&self, batch: &mut Batch) -> Result<()>;
    /// Takes in a group's description, and returns the pages that it still needs.
    fn learn(&self, described: &[u8]) -> Result<Missing>;
    /// Returns the new demands, or with `again` all that are unmet.
    fn demands(&self, again: bool) -> Result<Demands>;
    /// Loads stored pages into the EPC, as far as there is room.
    fn prefetch(&self, range: Range<u64>) -> Result<()>;
    /// Returns which pages were used in the first block from `offset` on that has any.
    fn sample_use(&self, offset: u64) -> Result<Option<Sample>>;

    /// Seals pages of a frozen enclave, which must give every one.
    fn export(&self, offsets: &[u64], batch: &mut Batch) -> Result<()> {
        self.try_export(offsets, batch)?;
        match batch.entries.iter().find(|entry| entry.status != 0) {
            Some(failed) => Err(refusal::explain(failed.status))
                .with_context(|| format!("cannot seal the page at offset {:#x}", failed.offset)),
            None => Ok(()),
        }
    }
}

pub struct KernelEnclave(pub OwnedFd);

impl AsFd for KernelEnclave {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Enclave for KernelEnclave {
    fn info(&self) -> Result<EnclaveInfo> {
        Ok(ENCLAVE_INFO.get(&self.0)?)
    }

    fn changes(&self, offset: u64) -> Result<(Vec<u64>, u64)> {
        let mut request = ioctl::Changes::new_zeroed();
        request.changed.first = offset / PAGE;
        let answer = explained(ioctl::CHANGES.call(&self.0, request))?;
        let ioctl::ChangedPages { first, pages } = &answer.changed;
        let is_set = |bit: &u64| pages[*bit as usize / 64] >> (bit % 64) & 1 == 1;
        let offset = |bit| (first + bit) * PAGE;
        let offsets = (0..Changes::PAGES).filter(is_set).map(offset);
        Ok((offsets.collect(), offset(Changes::PAGES)))
    }

    fn try_export(&self, offsets: &[u64], batch: &mut Batch) -> Result<()> {
        let entry = |&offset: &u64| Entry {
            offset,
            ..Entry::new_zeroed()
        };
        batch.entries = offsets.iter().map(entry).collect();
        batch.transfer(&self.0, ioctl::EXPORT, None).map(drop)
    }

    fn describe(&self, group: u64) -> Result<(u64, Vec<u8>)> {
        let request = Group {
            group,
            ..Group::new_zeroed()
        };
        let answer = explained(ioctl::DESCRIBE.call(&self.0, request))?;
        Ok((
            answer.group,
            [&answer.description[..], &answer.max_access].concat(),
        ))
    }

    fn import(&self, batch: &mut Batch) -> Result<()> {
        batch.transfer(&self.0, ioctl::IMPORT, None).map(drop)
    }

    fn learn(&self, described: &[u8]) -> Result<Missing> {
        let mut request = Group::new_zeroed();
        let (description, max_access) = (described.split_first_chunk())
            .and_then(|(first, rest)| Some((*first, rest.try_into().ok()?)))
            .context("a description has the wrong size")?;
        (request.description, request.max_access) = (description, max_access);
        Ok(explained(ioctl::LEARN.call(&self.0, request))?.missing)
    }

    fn demands(&self, again: bool) -> Result<Demands> {
        let mut request = ioctl::Demands::new_zeroed();
        request.flags = u32::from(again) * ioctl::DEMANDS_AGAIN;
        let answer = ioctl::DEMANDS.call(&self.0, request)?;
        Ok(Demands {
            offsets: answer.offsets[..answer.count as usize].into(),
            arrived: answer.unlearned_groups == 0 && answer.missing_pages == 0,
        })
    }

    fn prefetch(&self, range: Range<u64>) -> Result<()> {
        let (offset, length) = (range.start, range.end.saturating_sub(range.start));
        ioctl::PREFETCH.call(&self.0, PageRange { offset, length })?;
        Ok(())
    }

    fn sample_use(&self, offset: u64) -> Result<Option<Sample>> {
        let mut sample = Sample::new_zeroed();
        sample.offset = offset;
        found(SAMPLE_USE.call(&self.0, sample))
    }
}
