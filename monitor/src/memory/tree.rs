//! A radix tree from page numbers to words, laid out as an x86 page table. It serves as the EPCM
//! and as the shadow page tables, so both cost memory only where an enclave has pages.

use super::pool::Pool;
use super::pte;
use super::shootdown::Shootdown;
use crate::Refusal;
use crate::platform::{Platform, PrivateAddress};
use core::ops::{ControlFlow, Range};

const FAN_OUT_BITS: u32 = 9;
const FAN_OUT: u64 = 1 << FAN_OUT_BITS;
const LINK: u64 = pte::PRESENT | pte::WRITABLE | pte::USER | pte::ACCESSED;

/// A word of zero is absent.
#[derive(Clone, Copy)]
pub(crate) struct Tree {
    root: PrivateAddress,
    levels: u32,
    /// Page numbers from here on are not in the tree. In a shadow table, those are the firmware's.
    end: u64,
}

impl Tree {
    pub const EMPTY: Self = Self::new(PrivateAddress(0), 0);

    pub const fn new(root: PrivateAddress, end: u64) -> Self {
        let bits = u64::BITS - (end.saturating_sub(1) | 1).leading_zeros();
        Self {
            root,
            levels: bits.div_ceil(FAN_OUT_BITS),
            end,
        }
    }

    /// Whether it is [`EMPTY`](Self::EMPTY), and so has no table at all.
    pub const fn is_rootless(self) -> bool {
        self.end == 0
    }

    pub const fn root(self) -> PrivateAddress {
        self.root
    }

    /// The page's word, if the tables that lead to it exist.
    pub fn find(self, platform: &impl Platform, page: u64) -> Option<PrivateAddress> {
        if page >= self.end {
            return None;
        }
        let table = (1..self.levels).rev().try_fold(self.root, |table, level| {
            child(platform, word(table, page, level))
        })?;
        Some(word(table, page, 0))
    }

    /// The page's word, or 0.
    pub fn get(self, platform: &impl Platform, page: u64) -> u64 {
        self.find(platform, page).map_or(0, |at| platform.load(at))
    }

    pub fn erase(self, platform: &impl Platform, page: u64) {
        if let Some(at) = self.find(platform, page) {
            platform.store(at, 0);
        }
    }

    /// The page's word, after adding the tables that lead to it.
    pub fn reach(
        self,
        platform: &impl Platform,
        pool: &Pool,
        page: u64,
    ) -> Result<PrivateAddress, Refusal> {
        if page >= self.end {
            return Err(Refusal::InvalidParameter);
        }
        let mut table = self.root;
        for level in (1..self.levels).rev() {
            let link = word(table, page, level);
            table = match child(platform, link) {
                Some(child) => child,
                None => {
                    let child = pool.take_zeroed(platform)?;
                    platform.store(link, child.0 | platform.encryption_mask() | LINK);
                    child
                }
            };
        }
        Ok(word(table, page, 0))
    }

    /// Visits each word that is present among `pages`, in order: its page, place and value.
    pub fn scan<B>(
        self,
        platform: &impl Platform,
        pages: Range<u64>,
        mut visit: impl FnMut(u64, PrivateAddress, u64) -> ControlFlow<B>,
    ) -> Option<B> {
        let pages = pages.start..pages.end.min(self.end);
        scan(platform, self.root, self.levels - 1, pages, &mut visit).break_value()
    }

    pub fn for_each(
        self,
        platform: &impl Platform,
        pages: Range<u64>,
        mut visit: impl FnMut(u64, PrivateAddress, u64),
    ) {
        self.scan::<()>(platform, pages, |page, at, value| {
            visit(page, at, value);
            ControlFlow::Continue(())
        });
    }

    /// How many frames the tree has. Not for a shadow table, whose root has the firmware's entries.
    pub fn tables(self, platform: &impl Platform) -> u64 {
        let mut count = 0;
        each_table(platform, self.root, self.levels - 1, &mut |_| count += 1);
        count
    }

    /// Frees a tree that no processor walks.
    pub fn free<'a, P: Platform>(
        self,
        platform: &P,
        pool: &'a Pool,
        shootdown: &mut Shootdown<'a, P>,
    ) {
        let mut retire = |table| shootdown.retire(pool, table);
        each_table(platform, self.root, self.levels - 1, &mut retire);
    }

    /// Empties the tree, and frees every table but the root.
    pub fn clear<'a, P: Platform>(
        self,
        platform: &P,
        pool: &'a Pool,
        shootdown: &mut Shootdown<'a, P>,
    ) {
        let top = self.levels - 1;
        for index in 0..self.end.div_ceil(1 << (FAN_OUT_BITS * top)) {
            let link = self.root.plus(index * 8);
            if let Some(table) = child(platform, link) {
                shootdown.replace(link, 0);
                if top > 0 {
                    let mut retire = |table| shootdown.retire(pool, table);
                    each_table(platform, table, top - 1, &mut retire);
                }
            }
        }
    }
}

const fn word(table: PrivateAddress, page: u64, level: u32) -> PrivateAddress {
    table.plus((page >> (FAN_OUT_BITS * level)) % FAN_OUT * 8)
}

fn child(platform: &impl Platform, link: PrivateAddress) -> Option<PrivateAddress> {
    let value = platform.load(link);
    (value != 0).then(|| PrivateAddress(value & pte::ADDRESS & !platform.encryption_mask()))
}

fn scan<B>(
    platform: &impl Platform,
    table: PrivateAddress,
    level: u32,
    mut pages: Range<u64>,
    visit: &mut impl FnMut(u64, PrivateAddress, u64) -> ControlFlow<B>,
) -> ControlFlow<B> {
    while !pages.is_empty() {
        let at = word(table, pages.start, level);
        let next = (pages.start | ((1 << (FAN_OUT_BITS * level)) - 1)) + 1;
        if level == 0 {
            match platform.load(at) {
                0 => {}
                value => visit(pages.start, at, value)?,
            }
        } else if let Some(child) = child(platform, at) {
            let within = pages.start..next.min(pages.end);
            scan(platform, child, level - 1, within, visit)?;
        }
        pages.start = next;
    }
    ControlFlow::Continue(())
}

/// Visits each table after those below it.
fn each_table(
    platform: &impl Platform,
    table: PrivateAddress,
    level: u32,
    visit: &mut impl FnMut(PrivateAddress),
) {
    if level > 0 {
        for child in (0..FAN_OUT).filter_map(|index| child(platform, table.plus(index * 8))) {
            each_table(platform, child, level - 1, visit);
        }
    }
    visit(table);
}
