//! Sealed pages, as the driver takes them and as they travel.

use std::ops::Range;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::{GROUP, form};
use nestedsgx_driver_client::migration::{self as ioctl, Page, PagesIoctl, SealedPage as Entry};
use nestedsgx_driver_client::pager::FORM_STORED as STORED;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{PAGE, explained};

const BATCH_PAGES: usize = GROUP as usize;

/// Room for sealed pages: by default, one group's.
pub struct Batch {
    pub entries: Vec<Entry>,
    /// The content of each entry.
    pub pages: Box<[Page]>,
    /// Pages that their enclave has marked as needing integrity only are exported unencrypted.
    pub may_be_clear: bool,
}

impl Default for Batch {
    fn default() -> Self {
        Self::of_groups(1)
    }
}

impl Batch {
    pub fn of_groups(groups: usize) -> Self {
        Self {
            entries: Vec::new(),
            may_be_clear: false,
            pages: std::iter::repeat_with(Page::new_zeroed)
                .take(groups * BATCH_PAGES)
                .collect(),
        }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// How many messages it fills: at least one. Each holds what a default batch can unpack.
    pub fn parts(&self) -> usize {
        self.entries.len().div_ceil(BATCH_PAGES).max(1)
    }

    /// Appends each copy's entry, followed by its page unless that is zero or on a sub-host.
    /// Gives their number.
    pub fn pack(&self, out: &mut Vec<u8>) -> u64 {
        (0..self.parts())
            .map(|part| self.pack_part(part, out))
            .sum()
    }

    pub fn pack_part(&self, part: usize, out: &mut Vec<u8>) -> u64 {
        let all = self.entries.iter().zip(&self.pages);
        let part = all.skip(part * BATCH_PAGES).take(BATCH_PAGES);
        let copies = part.filter(|(entry, _)| entry.status == 0);
        let pieces = copies.clone().flat_map(|(entry, page)| {
            let has_content = entry.form & (form::ZERO | STORED) == 0;
            [entry.as_bytes(), if has_content { &page.0 } else { &[] }]
        });
        // No more than is needed: in time, Linux backs spare room with huge pages.
        out.reserve_exact(pieces.clone().map(<[u8]>::len).sum());
        pieces.for_each(|piece| out.extend_from_slice(piece));
        copies.count() as u64
    }

    pub fn unpack(&mut self, mut bytes: &[u8]) -> Result<()> {
        const CUT: &str = "a batch of pages is cut short";
        self.entries.clear();
        for page in &mut self.pages {
            if bytes.is_empty() {
                break;
            }
            let (entry, rest) = Entry::read_from_prefix(bytes).ok().context(CUT)?;
            bytes = rest;
            if entry.form & (form::ZERO | STORED) == 0 {
                let (content, rest) = bytes.split_at_checked(PAGE as usize).context(CUT)?;
                page.0.copy_from_slice(content);
                bytes = rest;
            }
            self.entries.push(entry);
        }
        ensure!(bytes.is_empty(), "a batch has too many pages");
        Ok(())
    }

    pub(super) fn transfer(
        &mut self,
        file: &OwnedFd,
        request: PagesIoctl,
        range: Option<Range<u64>>,
    ) -> Result<u64> {
        let flags = u32::from(self.may_be_clear) * ioctl::PAGES_MAY_BE_CLEAR;
        explained(request.call(file, &mut self.entries, &mut self.pages, flags, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(forms: &[(u64, u32)]) -> Vec<u8> {
        let mut batch = Batch::default();
        for (index, &(form, status)) in forms.iter().enumerate() {
            batch.pages[index].0.fill(index as u8 + 1);
            batch.entries.push(Entry {
                offset: index as u64 * PAGE,
                form,
                status,
                ..Entry::new_zeroed()
            });
        }
        let mut bytes = Vec::new();
        batch.pack(&mut bytes);
        bytes
    }

    #[test]
    fn zero_pages_and_refused_ones_take_no_room() {
        let bytes = packed(&[(form::ZERO, 0), (0, 1), (form::FINAL, 0)]);
        assert_eq!(bytes.len(), 40 + 40 + 4096);
        let mut batch = Batch::default();
        batch.unpack(&bytes).unwrap();
        let offsets: Vec<u64> = batch.entries.iter().map(|entry| entry.offset).collect();
        assert_eq!(offsets, [0, 2 * PAGE]);
        assert_eq!(batch.pages[1].0, [3; 4096]);
    }

    #[test]
    fn a_large_batch_travels_in_parts_that_a_default_one_can_unpack() {
        let mut large = Batch::of_groups(2);
        large.entries = vec![Entry::new_zeroed(); BATCH_PAGES + 1];
        large.pages[BATCH_PAGES].0.fill(7);
        let mut small = Batch::default();
        assert_eq!((large.parts(), small.parts()), (2, 1));
        for (part, count) in [BATCH_PAGES, 1].into_iter().enumerate() {
            let mut bytes = Vec::new();
            assert_eq!(large.pack_part(part, &mut bytes), count as u64);
            small.unpack(&bytes).unwrap();
        }
        assert_eq!(small.pages[0].0, [7; 4096]);
    }

    #[test]
    fn a_batch_that_is_cut_or_too_long_is_refused() {
        let mut batch = Batch::default();
        let one = packed(&[(0, 0)]);
        assert!(batch.unpack(&one[..39]).is_err());
        assert!(batch.unpack(&one[..one.len() - 1]).is_err());
        assert!(batch.unpack(&one.repeat(BATCH_PAGES)).is_ok());
        assert!(batch.unpack(&one.repeat(BATCH_PAGES + 1)).is_err());
    }
}
