//! One process's view of one enclave: the shadow page table that its threads run on, and the
//! grants that say how the process has mapped the enclave. Both are only caches.

use super::shootdown::Shootdown;
use super::tree::Tree;
use super::{USER_END, pte};
use crate::platform::{Platform, PrivateAddress};
use crate::{Machine, Refusal};
use core::ops::Range;
use nestedsgx_abi::sgx::{PAGE_SIZE, SecInfoFlags};

/// The words at the start of a view's frame. The grants follow, two words each, then the threads.
#[derive(Clone, Copy)]
enum Field {
    Space,
    Next,
    Root,
    GrantCount,
    /// The grant that makes room next.
    Victim,
    /// The pages of the process that the shadow table maps lie between these two.
    ProcessStart,
    ProcessEnd,
}

const GRANTS_AT: u64 = 64;
const MAX_GRANTS: u64 = (THREADS_AT - GRANTS_AT) / 16;
/// The count of threads is the sum of this many words, each in a cache line of its own.
const THREAD_COUNTS: u64 = 16;
const THREADS_AT: u64 = PAGE_SIZE - 64 * THREAD_COUNTS;

/// Reading needs the enclave's lock. Changing needs its write lock, but for the thread count.
pub(crate) struct View<'a, P> {
    platform: &'a P,
    frame: PrivateAddress,
}

impl<P> Clone for View<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for View<'_, P> {}

/// Names a view until the enclave's write lock is next taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ViewId(PrivateAddress);

impl ViewId {
    pub fn on<P>(self, platform: &P) -> View<'_, P> {
        let Self(frame) = self;
        View { platform, frame }
    }
}

/// A thread's part in its view's count.
#[must_use]
pub(crate) struct Counted(PrivateAddress);

impl Counted {
    /// Needs the enclave's lock, for reading at least.
    #[inline(always)]
    pub fn release(self, platform: &impl Platform) {
        platform.add(self.0, 1u64.wrapping_neg());
    }
}

/// An enclave's views.
#[derive(Clone, Copy)]
pub(crate) struct ViewList(Option<PrivateAddress>);

impl ViewList {
    pub const EMPTY: Self = Self(None);

    pub fn iter<P: Platform>(self, platform: &P) -> impl Iterator<Item = View<'_, P>> {
        let view = move |frame| View { platform, frame };
        core::iter::successors(self.0.map(view), move |last| last.next().map(view))
    }

    pub fn find<P: Platform>(self, platform: &P, space: u64) -> Option<View<'_, P>> {
        self.iter(platform).find(|view| view.space() == space)
    }

    pub fn add<'a, P: Platform>(
        &mut self,
        machine: Machine<'a, P>,
        space: u64,
    ) -> Result<View<'a, P>, Refusal> {
        let (platform, pool) = (machine.platform, &machine.monitor.metadata);
        let frame = pool.take_zeroed(platform)?;
        let root = pool
            .take_zeroed(platform)
            .inspect_err(|_| Shootdown::new(platform).retire(pool, frame))?;
        platform.map_firmware(root);
        let view = View { platform, frame };
        view.set(Field::Space, space);
        view.set(Field::Root, root.0);
        view.set_next(self.0.replace(frame));
        view.set(Field::ProcessStart, u64::MAX);
        Ok(view)
    }

    /// No thread may be running on the view.
    pub fn remove<'a, P: Platform>(&mut self, machine: Machine<'a, P>, view: View<'a, P>) {
        let platform = machine.platform;
        let mut views = self.iter(platform);
        match views.find(|other| other.next() == Some(view.frame)) {
            Some(before) => before.set_next(view.next()),
            None => self.0 = view.next(),
        }
        let mut shootdown = Shootdown::new(platform);
        view.shadow()
            .clear(platform, &machine.monitor.shadows, &mut shootdown);
        shootdown.retire(&machine.monitor.metadata, view.shadow().root());
        shootdown.retire(&machine.monitor.metadata, view.frame);
    }
}

impl<P: Platform> View<'_, P> {
    fn at(self, field: Field) -> PrivateAddress {
        self.frame.plus(field as u64 * 8)
    }

    fn get(self, field: Field) -> u64 {
        self.platform.load(self.at(field))
    }

    fn set(self, field: Field, value: u64) {
        self.platform.store(self.at(field), value);
    }

    /// Bit 0 tells a frame at address 0 from the end of the list.
    fn next(self) -> Option<PrivateAddress> {
        self.get(Field::Next).checked_sub(1).map(PrivateAddress)
    }

    fn set_next(self, next: Option<PrivateAddress>) {
        self.set(Field::Next, next.map_or(0, |frame| frame.0 + 1));
    }

    pub fn id(self) -> ViewId {
        ViewId(self.frame)
    }

    pub fn space(self) -> u64 {
        self.get(Field::Space)
    }

    #[inline(always)]
    pub fn shadow(self) -> Tree {
        Tree::new(PrivateAddress(self.get(Field::Root)), USER_END / PAGE_SIZE)
    }

    fn thread_count(self, vcpu: u64) -> PrivateAddress {
        self.frame.plus(THREADS_AT + 64 * (vcpu % THREAD_COUNTS))
    }

    /// Needs the enclave's write lock.
    pub fn threads(self) -> u64 {
        (0..THREAD_COUNTS)
            .map(|vcpu| self.platform.load(self.thread_count(vcpu)))
            .fold(0, u64::wrapping_add)
    }

    #[inline(always)]
    pub fn count_thread(self) -> Counted {
        let at = self.thread_count(self.platform.vcpu() as u64);
        self.platform.add(at, 1);
        Counted(at)
    }

    /// Removes the shadow entries for these linear pages.
    pub fn unmap(self, shootdown: &mut Shootdown<P>, pages: Range<u64>) {
        self.shadow().for_each(self.platform, pages, |_, entry, _| {
            shootdown.replace(entry, 0)
        });
    }

    /// Whether the processor has used the linear page since this was last asked.
    pub fn take_accessed(self, page: u64) -> bool {
        self.shadow().find(self.platform, page).is_some_and(|at| {
            self.platform.update(at, |entry| {
                (entry & pte::ACCESSED != 0).then_some(entry & !pte::ACCESSED)
            })
        })
    }

    pub fn process_pages(self) -> Range<u64> {
        self.get(Field::ProcessStart)..self.get(Field::ProcessEnd)
    }

    pub fn note_process_page(self, page: u64) {
        let known = self.process_pages();
        self.set(Field::ProcessStart, known.start.min(page));
        self.set(Field::ProcessEnd, known.end.max(page + 1));
    }

    fn grant_at(self, index: u64) -> (Range<u64>, SecInfoFlags) {
        let at = self.frame.plus(GRANTS_AT + index * 16);
        let first = self.platform.load(at);
        let permissions = SecInfoFlags::from_bits_retain(first) & SecInfoFlags::RWX;
        (first >> 3..self.platform.load(at.plus(8)), permissions)
    }

    fn set_grant(self, index: u64, (pages, permissions): (Range<u64>, SecInfoFlags)) {
        let at = self.frame.plus(GRANTS_AT + index * 16);
        self.platform
            .store(at, pages.start << 3 | permissions.bits());
        self.platform.store(at.plus(8), pages.end);
    }

    /// How the process has mapped a linear page, if that is known.
    pub fn granted(self, page: u64) -> Option<SecInfoFlags> {
        (0..self.get(Field::GrantCount))
            .map(|index| self.grant_at(index))
            .find_map(|(pages, permissions)| pages.contains(&page).then_some(permissions))
    }

    /// No grant may cover the pages yet. When the view is full, the grants make room in turn.
    pub fn grant(self, pages: Range<u64>, permissions: SecInfoFlags) {
        let mut index = self.get(Field::GrantCount);
        if index < MAX_GRANTS {
            self.set(Field::GrantCount, index + 1);
        } else {
            index = self.get(Field::Victim);
            self.set(Field::Victim, (index + 1) % MAX_GRANTS);
        }
        self.set_grant(index, (pages, permissions));
    }

    pub fn revoke(self, gone: &Range<u64>) {
        for index in (0..self.get(Field::GrantCount)).rev() {
            let (pages, permissions) = self.grant_at(index);
            if pages.end <= gone.start || gone.end <= pages.start {
                continue;
            }
            let last = self.get(Field::GrantCount) - 1;
            self.set_grant(index, self.grant_at(last));
            self.set(Field::GrantCount, last);
            for rest in [pages.start..gone.start, gone.end..pages.end] {
                if !rest.is_empty() {
                    self.grant(rest, permissions);
                }
            }
        }
    }
}
