//! Sending pages, over several streams. Each has one batch in flight, which bounds our memory.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Result, ensure};
use nestedsgx_abi::protocol::migration::GROUP;

use crate::link::Link;
use crate::message::Request;
use nestedsgx_migrate_core::driver::{
    Batch, Demands, Enclave, GROUP_BYTES, Missing, PAGE, UNLEARNED,
};
use nestedsgx_pager::Spill;

/// A demanded page brings along those that are missing in its block of this many.
const NEIGHBOURS: u64 = 16;
/// The monitor seals, and opens, at most this many groups in a call.
const GROUPS_A_CALL: usize = 2;
/// A demand waits behind such calls, so they take one group until this many have passed without one.
const CALM: u64 = 8;

pub const STILL_LACKING: &str = "all pages are sent, but the destination still lacks some";

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Clears the bits of these pages of a group, and gives the offsets of those that were set.
fn take(missing: &mut Missing, group: u64, pages: Range<u64>) -> Vec<u64> {
    let was_set = |&page: &u64| {
        let (word, bit) = (&mut missing[page as usize / 64], 1 << (page % 64));
        std::mem::replace(word, *word & !bit) & bit != 0
    };
    let offset = |page| group * GROUP_BYTES + page * PAGE;
    pages.filter(was_set).map(offset).collect()
}

/// How far a pass has come: an enclave, and an offset in it.
#[derive(Default)]
struct Cursor(usize, u64);

/// How far a round of pre-copy has looked, and the offsets that it has yet to send from there.
#[derive(Default)]
struct Round {
    cursor: Cursor,
    changed: VecDeque<u64>,
}

/// What is left of the groups that a demand reached before the background streams did. A group is
/// named by its enclave and its number.
#[derive(Default)]
struct Left {
    groups: HashMap<(usize, u64), Missing>,
    /// The streams have taken all before this one, though their pages may still be on the way.
    next: (usize, u64),
}

impl Left {
    fn note(&mut self, group: (usize, u64), missing: Missing) {
        if group >= self.next {
            self.groups.entry(group).or_insert(missing);
        }
    }

    /// The streams call it in order, and send what it gives.
    fn take_rest(&mut self, group: (usize, u64), missing: Missing) -> Missing {
        self.next = (group.0, group.1 + 1);
        let left = self.groups.remove(&group).unwrap_or(missing);
        std::array::from_fn(|word| missing[word] & left[word])
    }
}

pub struct Sender<'a> {
    enclaves: &'a [Box<dyn Enclave>],
    sizes: Vec<u64>,
    spill: Option<&'a Spill>,
    /// Is told how many pages were just sent, and fails to end the pass.
    sent: &'a (dyn Fn(u64) -> Result<()> + Sync),
    failed: AtomicBool,
    left: Mutex<Left>,
    /// Held while demands are served. The background streams pass through it before each batch.
    demand_priority: Mutex<()>,
    batches_since_demand: AtomicU64,
}

impl<'a> Sender<'a> {
    pub fn new(
        enclaves: &'a [Box<dyn Enclave>],
        sent: &'a (dyn Fn(u64) -> Result<()> + Sync),
    ) -> Result<Self> {
        let sizes = enclaves.iter().map(|enclave| Ok(enclave.info()?.size));
        Ok(Self {
            enclaves,
            sizes: sizes.collect::<Result<_>>()?,
            sent,
            spill: None,
            failed: AtomicBool::new(false),
            left: Mutex::default(),
            demand_priority: Mutex::default(),
            batches_since_demand: AtomicU64::new(0),
        })
    }

    /// Cold pages then go to the sub-hosts, unless a thread waits for them.
    pub fn spilling(self, spill: Option<&'a Spill>) -> Self {
        Self { spill, ..self }
    }

    fn divert(&self, enclave: usize, batch: &mut Batch) -> Result<()> {
        let divert = |spill: &Spill| spill.divert(enclave, batch, &|| (self.sent)(0));
        self.spill.map_or(Ok(()), divert)
    }

    /// Repeats `work` on every link until it gives false, or fails on any.
    fn on_each(
        &self,
        links: &mut [Link],
        work: impl Fn(&mut Link, &mut Batch) -> Result<bool> + Sync,
    ) -> Result<()> {
        let stream = |link: &mut Link| {
            let mut batch = Batch::of_groups(GROUPS_A_CALL);
            batch.may_be_clear = self.spill.is_some();
            let mut has_more = true;
            while has_more && !self.failed.load(Relaxed) {
                has_more =
                    work(link, &mut batch).inspect_err(|_| self.failed.store(true, Relaxed))?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads: Vec<_> = links
                .iter_mut()
                .map(|link| scope.spawn(|| stream(link)))
                .collect();
            threads.into_iter().try_for_each(join)
        })
    }

    fn next(&self, cursor: &mut Cursor) -> Option<(usize, u64)> {
        while cursor.1 >= *self.sizes.get(cursor.0)? {
            *cursor = Cursor(cursor.0 + 1, 0);
        }
        Some((cursor.0, cursor.1))
    }

    fn send(
        &self,
        link: &mut Link,
        enclave: usize,
        batch: &Batch,
        mut load: Option<Range<u64>>,
    ) -> Result<u64> {
        let (mut body, mut count) = (Vec::new(), 0);
        for part in 0..batch.parts() {
            body.clear();
            count += batch.pack_part(part, &mut body);
            let load = load.take_if(|_| part + 1 == batch.parts());
            if !body.is_empty() || load.is_some() {
                link.tell(&Request::Pages { enclave, load }, &body)?;
            }
        }
        (self.sent)(count).map(|()| count)
    }

    /// Seals the round's next pages, and gives their enclave.
    fn seal_changed(
        &self,
        mut round: MutexGuard<'_, Round>,
        batch: &mut Batch,
    ) -> Result<Option<usize>> {
        while round.changed.is_empty() {
            let Some((index, start)) = self.next(&mut round.cursor) else {
                return Ok(None);
            };
            let (changed, end) = self.enclaves[index].changes(start)?;
            (round.changed, round.cursor.1) = (changed.into(), end);
        }
        let count = round.changed.len().min(GROUPS_A_CALL * GROUP as usize);
        let offsets: Vec<u64> = round.changed.drain(..count).collect();
        let index = round.cursor.0;
        drop(round);
        self.enclaves[index].try_export(&offsets, batch)?;
        Ok(Some(index))
    }

    /// One round of pre-copy. Gives the number of pages that had changed.
    pub fn send_changed(&self, links: &mut [Link]) -> Result<u64> {
        let (round, count) = (Mutex::new(Round::default()), AtomicU64::new(0));
        self.on_each(links, |link, batch| {
            let Some(index) = self.seal_changed(lock(&round), batch)? else {
                return Ok(false);
            };
            self.divert(index, batch)?;
            count.fetch_add(self.send(link, index, batch, None)?, Relaxed);
            Ok(true)
        })?;
        Ok(count.into_inner())
    }

    /// Describes the first group from `group` on that may have pages, and asks what it lacks.
    fn describe(&self, link: &mut Link, enclave: usize, group: u64) -> Result<(u64, Missing)> {
        let (group, description) = self.enclaves[enclave].describe(group)?;
        Ok((
            group,
            link.ask(&Request::Learn { enclave }, &description)?.0,
        ))
    }

    /// Sends all that the destination lacks of the frozen enclaves. With `load`, the destination
    /// moves each group into its EPC. It asks `stop` before each batch, and returns whether it
    /// came to the end.
    pub fn send_missing(
        &self,
        links: &mut [Link],
        load: bool,
        stop: &(dyn Fn() -> bool + Sync),
    ) -> Result<bool> {
        let cursor = Mutex::new(Cursor::default());
        self.on_each(links, |link, batch| {
            if stop() {
                return Ok(false);
            }
            drop(lock(&self.demand_priority));
            let is_calm = self.batches_since_demand.fetch_add(1, Relaxed) >= CALM;
            let most = if is_calm { GROUPS_A_CALL } else { 1 };
            // The empty groups between two others are learned only in order.
            let mut cursor = lock(&cursor);
            let Some((index, start)) = self.next(&mut cursor) else {
                return Ok(false);
            };
            let mut offsets = Vec::new();
            for _ in 0..most {
                let (group, missing) = self.describe(link, index, cursor.1 / GROUP_BYTES)?;
                let mut rest = lock(&self.left).take_rest((index, group), missing);
                offsets.extend(take(&mut rest, group, 0..GROUP));
                cursor.1 = (group + 1) * GROUP_BYTES;
                if cursor.1 >= self.sizes[index] {
                    break;
                }
            }
            let range = start..cursor.1;
            drop(cursor);

            self.enclaves[index].export(&offsets, batch)?;
            self.divert(index, batch)?;
            self.send(link, index, batch, load.then_some(range))?;
            Ok(true)
        })?;
        Ok(self.next(&mut lock(&cursor)).is_none())
    }

    fn serve_demand(
        &self,
        link: &mut Link,
        index: usize,
        demand: u64,
        batch: &mut Batch,
    ) -> Result<()> {
        let offset = demand & !(PAGE - 1);
        let (group, page) = (offset / GROUP_BYTES, offset / PAGE % GROUP);
        if demand & UNLEARNED != 0 {
            let (described, missing) = self.describe(link, index, group)?;
            lock(&self.left).note((index, described), missing);
            if described != group || missing[page as usize / 64] >> (page % 64) & 1 == 0 {
                return Ok(());
            }
        }
        let first = page - page % NEIGHBOURS;
        let mut offsets = match lock(&self.left).groups.get_mut(&(index, group)) {
            Some(left) => take(left, group, first..first + NEIGHBOURS),
            None => Vec::new(),
        };
        if !offsets.contains(&offset) {
            offsets.push(offset);
        }
        self.enclaves[index].export(&offsets, batch)?;
        let start = group * GROUP_BYTES + first * PAGE;
        self.send(link, index, batch, Some(start..start + NEIGHBOURS * PAGE))
            .map(drop)
    }

    fn serve_demands(&self, link: &mut Link, is_sent: impl Fn() -> bool) -> Result<u64> {
        let (mut batch, mut count, mut again) = (Batch::default(), 0, true);
        while !self.failed.load(Relaxed) {
            let was_sent = is_sent();
            let (all, _): (Vec<Demands>, _) = link.ask(&Request::Demands { again }, &[])?;
            ensure!(
                all.len() == self.enclaves.len(),
                "the destination has other enclaves"
            );
            if all.iter().all(|enclave| enclave.arrived) && was_sent {
                break;
            }
            ensure!(!was_sent || self.failed.load(Relaxed), STILL_LACKING);
            let _first = lock(&self.demand_priority);
            for (index, demands) in all.iter().enumerate() {
                for &demand in &demands.offsets {
                    self.batches_since_demand.store(0, Relaxed);
                    self.serve_demand(link, index, demand, &mut batch)?;
                    count += 1;
                }
            }
            again = false;
        }
        Ok(count)
    }

    /// After the commit: sends what is missing, and first what threads wait for. It succeeds only
    /// if the destination has every page, and gives the number of demands.
    pub fn complete(&self, urgent: &mut Link, links: &mut [Link]) -> Result<u64> {
        thread::scope(|scope| {
            let background = scope.spawn(|| self.send_missing(links, true, &|| false));
            let demands = self.serve_demands(urgent, || background.is_finished());
            if demands.is_err() {
                self.failed.store(true, Relaxed);
            }
            join(background).and(demands)
        })
    }
}

/// Waits for a thread, and passes on its panic.
pub fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demands_and_streams_do_not_send_each_others_pages() {
        let (mut left, all) = (Left::default(), [u64::MAX; 8]);
        left.note((0, 5), all);
        take(left.groups.get_mut(&(0, 5)).unwrap(), 5, 0..64);
        assert_eq!(left.take_rest((0, 4), all), all);
        assert_eq!(left.take_rest((0, 5), all)[..2], [0, u64::MAX]);
        // A demand that was made before the streams came, and is served after them.
        left.note((0, 5), all);
        assert!(left.groups.is_empty());
        left.note((1, 0), all);
        assert_eq!(left.groups.len(), 1);
    }

    #[test]
    fn a_page_is_taken_once() {
        let mut missing = [0b101, 1, 0, 0, 0, 0, 0, 1 << 63];
        let base = 3 * GROUP_BYTES;
        assert_eq!(take(&mut missing, 3, 0..16), [base, base + 2 * PAGE]);
        let rest = [base + 64 * PAGE, base + 511 * PAGE];
        assert_eq!(take(&mut missing, 3, 0..GROUP), rest);
        assert_eq!(missing, Missing::default());
    }
}
