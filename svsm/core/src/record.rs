//! The role of every guest-physical page.
//!
//! VMPL0 can reach all memory, so this record is all that keeps a guest's address from naming the
//! firmware or a VMSA. Each page has a word with its role and a count of the accesses in progress.
//! An access pins its page, and a change of role waits for the pins, so vCPUs share no lock.

use core::ops::Range;
use core::sync::atomic::{AtomicU16, Ordering::SeqCst};
use nestedsgx_abi::snp::PAGE;

/// The use that a page has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Role {
    /// Not the guest's, for good: the firmware, the EPC, or no RAM at all.
    Foreign = 0,
    /// The guest's RAM. No page that the host could put at this address is validated.
    Unvalidated = 1 << 12,
    /// Validated, zeroed since, and open to the guest.
    Guest = 2 << 12,
    /// One of the guest's VMSAs.
    Vmsa = 3 << 12,
    /// One vCPU holds it, to change its role or to serve its call.
    Held = 4 << 12,
}

const PINS: u16 = (1 << 12) - 1;

impl Role {
    fn of(word: u16) -> Self {
        const ALL: [Role; 5] = [
            Role::Foreign,
            Role::Unvalidated,
            Role::Guest,
            Role::Vmsa,
            Role::Held,
        ];
        ALL[usize::from(word >> 12)]
    }
}

/// The size of the record of the addresses below `end`.
pub fn bytes_for(end: u64) -> u64 {
    (end / PAGE * size_of::<AtomicU16>() as u64).next_multiple_of(PAGE)
}

/// A word for each page, with its role and its pins.
#[derive(Clone, Copy)]
pub struct Record<'a>(&'a [AtomicU16]);

impl<'a> Record<'a> {
    /// Makes a record in these words. Zeroed ones make every page foreign.
    pub fn new(words: &'a [AtomicU16]) -> Self {
        Self(words)
    }

    fn word(&self, address: u64) -> Option<&'a AtomicU16> {
        self.0.get(usize::try_from(address / PAGE).ok()?)
    }

    fn words(&self, pages: &Range<u64>) -> Option<&'a [AtomicU16]> {
        self.0
            .get((pages.start / PAGE) as usize..(pages.end / PAGE) as usize)
    }

    /// Gives pages their role at launch, before any other vCPU runs.
    pub fn assign(&self, pages: &Range<u64>, role: Role) {
        for word in self.words(pages).expect("the record covers all RAM") {
            word.store(role as u16, core::sync::atomic::Ordering::Relaxed);
        }
    }

    /// The role of the page with this address.
    pub fn role(&self, address: u64) -> Role {
        self.word(address)
            .map_or(Role::Foreign, |word| Role::of(word.load(SeqCst)))
    }

    #[inline(always)]
    pub(crate) fn has_role(&self, address: u64, role: Role) -> bool {
        let word = self.word(address).map(|word| word.load(SeqCst));
        word.unwrap_or(Role::Foreign as u16) & !PINS == role as u16
    }

    /// Keeps a page the guest's. Nothing may wait while it holds a pin.
    #[inline(always)]
    pub(crate) fn pin(&self, address: u64) -> Option<Pin<'a>> {
        let word = self.word(address)?;
        #[cold]
        fn join_others(word: &AtomicU16) -> bool {
            let pinned = |old: u16| (old & !PINS == Role::Guest as u16).then(|| old + 1);
            word.fetch_update(SeqCst, SeqCst, pinned).is_ok()
        }
        let first =
            word.compare_exchange(Role::Guest as u16, Role::Guest as u16 + 1, SeqCst, SeqCst);
        (first.is_ok() || join_others(word)).then(|| Pin(word))
    }

    /// As [`hold`](Self::hold) for one VMSA, which never has a pin to wait for.
    #[inline(always)]
    pub(crate) fn hold_vmsa(&self, page: u64) -> Option<Hold<'a>> {
        let (word, role) = (self.word(page)?, Role::Vmsa);
        (word.compare_exchange(role as u16, Role::Held as u16, SeqCst, SeqCst)).ok()?;
        let words = core::slice::from_ref(word);
        Some(Hold { words, role })
    }

    /// Takes sole hold of pages that all have `role`, once no access to them is in progress.
    /// Otherwise gives the role of a page that has another.
    pub(crate) fn hold(&self, page: u64, bytes: u64, role: Role) -> Result<Hold<'a>, Role> {
        let rest = self.0.get((page / PAGE) as usize..);
        let words = rest.and_then(|rest| rest.get(..(bytes / PAGE) as usize));
        let words = words.ok_or(Role::Foreign)?;
        let held =
            |old: u16| (old & !PINS == role as u16).then_some(old & PINS | Role::Held as u16);
        let mut hold = Hold { words: &[], role };
        for (index, word) in words.iter().enumerate() {
            word.fetch_update(SeqCst, SeqCst, held).map_err(Role::of)?;
            while word.load(SeqCst) & PINS != 0 {
                core::hint::spin_loop();
            }
            hold.words = &words[..=index];
        }
        Ok(hold)
    }
}

pub(crate) struct Pin<'a>(&'a AtomicU16);

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub(crate) struct Hold<'a> {
    words: &'a [AtomicU16],
    /// What the pages become when the hold ends. It begins as what they were.
    pub role: Role,
}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        for word in self.words {
            word.store(self.role as u16, core::sync::atomic::Ordering::Release);
        }
    }
}
