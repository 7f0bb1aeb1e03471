//! The EPCM: one word for each page of an enclave, in a tree that the enclave owns.
//!
//! Intel's EPCM is indexed by frame, because there the kernel picks frames and maps them. Here
//! only the monitor does, so a frame cannot appear in the wrong enclave or at the wrong address.
//! An evicted page keeps its word, with its version in the place of its frame.

use super::tree::Tree;
use crate::platform::{Platform, PrivateAddress};
use nestedsgx_abi::protocol::migration::form;
use nestedsgx_abi::sgx::{PAGE_SIZE, PageType, SecInfoFlags};

/// Permissions, PENDING, MODIFIED, PR and the type, each where SECINFO has it.
const FLAGS: u64 = 0x73f;
const RESIDENT: u64 = 1 << 6;
/// Set where the monitor, and not the processor, makes the access.
const USED: u64 = 1 << 7;
const KEY_SHIFT: u32 = 11;
const KEY: u64 = 0xf << KEY_SHIFT;
const ONE_PIN: u64 = 1 << 15;
const PINS: u64 = 0xf * ONE_PIN;
const INTEGRITY_ONLY: u64 = 1 << 19;
/// What moves with a page to another machine.
const LASTING: u64 = FLAGS | KEY | INTEGRITY_ONLY;
const PLACE_SHIFT: u32 = form::VERSION_SHIFT;
const INHERITED: u64 = 1 << 63;
const PLACE: u64 = !0 << PLACE_SHIFT & !INHERITED;

pub(crate) const MAX_VERSION: u64 = PLACE >> PLACE_SHIFT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Resident(PrivateAddress),
    Evicted {
        version: u64,
    },
    /// Not loaded since it came from another machine, and encrypted under that migration's key.
    Inherited {
        version: u64,
    },
}

/// A page's word as it was read. Changing it needs the enclave's write lock, but for the pins.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    /// Counted from the enclave's base.
    pub number: u64,
    at: PrivateAddress,
    word: u64,
}

impl Page {
    pub const fn from_word(number: u64, at: PrivateAddress, word: u64) -> Self {
        Self { number, at, word }
    }

    /// A page from a migration's description. Whatever the peer says, it has no frame and no pin.
    pub const fn described(number: u64, at: PrivateAddress, word: u64) -> Self {
        Self::from_word(number, at, word & (LASTING | PLACE) | INHERITED)
    }

    /// The page's word in a migration's description.
    pub const fn describe(self, copy_version: u64) -> u64 {
        self.word & LASTING | copy_version << PLACE_SHIFT
    }

    pub fn find(platform: &impl Platform, epcm: Tree, number: u64) -> Option<Self> {
        let at = epcm.find(platform, number)?;
        let word = platform.load(at);
        (word != 0).then_some(Self { number, at, word })
    }

    pub const fn flags(self) -> SecInfoFlags {
        SecInfoFlags::from_bits_retain(self.word & FLAGS)
    }

    pub fn is(self, page_type: PageType) -> bool {
        self.flags().page_type() == Some(page_type)
    }

    /// Whether a change awaits the enclave's `EACCEPT`, and bars all access until then.
    pub fn is_unaccepted(self) -> bool {
        self.flags()
            .intersects(SecInfoFlags::PENDING | SecInfoFlags::MODIFIED)
    }

    pub fn is_accepted(self, page_type: PageType) -> bool {
        self.is(page_type) && !self.is_unaccepted()
    }

    /// What the enclave's own code may do with the page.
    pub fn permissions(self) -> SecInfoFlags {
        if self.is_accepted(PageType::Reg) {
            self.flags() & SecInfoFlags::RWX
        } else {
            SecInfoFlags::empty()
        }
    }

    pub const fn place(self) -> Place {
        let value = (self.word & PLACE) >> PLACE_SHIFT;
        if self.word & INHERITED != 0 {
            Place::Inherited { version: value }
        } else if self.word & RESIDENT == 0 {
            Place::Evicted { version: value }
        } else {
            Place::Resident(PrivateAddress(value * PAGE_SIZE))
        }
    }

    pub const fn frame(self) -> Option<PrivateAddress> {
        match self.place() {
            Place::Resident(frame) => Some(frame),
            _ => None,
        }
    }

    pub const fn key(self) -> u64 {
        (self.word & KEY) >> KEY_SHIFT
    }

    /// Whether the enclave has said that the page need not be secret. A change of type ends that.
    pub fn is_integrity_only(self) -> bool {
        self.word & INTEGRITY_ONLY != 0 && self.is(PageType::Reg)
    }

    pub const fn with_integrity_only(self, marked: bool) -> Self {
        self.with(INTEGRITY_ONLY, if marked { INTEGRITY_ONLY } else { 0 })
    }

    pub const fn word(self) -> u64 {
        self.word
    }

    /// The page, back in the place that an earlier word of its own gave.
    pub const fn with_place_of(self, word: u64) -> Self {
        self.with(PLACE | RESIDENT | INHERITED, word)
    }

    pub const fn is_used(self) -> bool {
        self.word & USED != 0
    }

    /// Whether a thread in the enclave has the page as its TCS or its current SSA frame.
    pub const fn is_pinned(self) -> bool {
        self.word & PINS != 0
    }

    pub const fn with_flags(self, flags: SecInfoFlags) -> Self {
        self.with(FLAGS, flags.bits())
    }

    pub const fn with_place(self, place: Place) -> Self {
        let bits = match place {
            Place::Resident(frame) => (frame.0 / PAGE_SIZE) << PLACE_SHIFT | RESIDENT,
            Place::Evicted { version } => version << PLACE_SHIFT,
            Place::Inherited { version } => version << PLACE_SHIFT | INHERITED,
        };
        self.with(PLACE | RESIDENT | INHERITED, bits)
    }

    pub const fn with_key(self, key: u64) -> Self {
        self.with(KEY, key << KEY_SHIFT)
    }

    pub const fn with_used(self, used: bool) -> Self {
        self.with(USED, if used { USED } else { 0 })
    }

    const fn with(self, field: u64, bits: u64) -> Self {
        Self {
            word: self.word & !field | bits & field,
            ..self
        }
    }

    pub fn store(self, platform: &impl Platform) {
        platform.store(self.at, self.word);
    }

    pub fn erase(self, platform: &impl Platform) {
        platform.store(self.at, 0);
    }

    /// `None` unless it is resident.
    pub fn pinnable(self) -> Option<Pinnable> {
        let is_tcs = self.is(PageType::Tcs);
        Some(Pinnable {
            at: self.at,
            frame: self.frame()?,
            limit: if is_tcs { ONE_PIN } else { PINS },
        })
    }
}

/// A resident page, until the enclave's write lock is next taken.
#[derive(Clone, Copy)]
pub(crate) struct Pinnable {
    at: PrivateAddress,
    pub frame: PrivateAddress,
    limit: u64,
}

impl Pinnable {
    /// Keeps the page in its frame and of its type. A TCS takes one pin, which is what makes it
    /// busy. Needs the enclave's lock, for reading at least.
    #[inline(always)]
    pub fn pin(self, platform: &impl Platform) -> Option<Pin> {
        let Self { at, frame, limit } = self;
        let pinned = |word: u64| (word & PINS < limit).then(|| (word + ONE_PIN) | USED);
        platform.update(at, pinned).then_some(Pin { at, frame })
    }
}

#[must_use]
pub(crate) struct Pin {
    at: PrivateAddress,
    pub frame: PrivateAddress,
}

impl Pin {
    /// Needs the enclave's lock, for reading at least.
    #[inline(always)]
    pub fn release(self, platform: &impl Platform) {
        platform.add(self.at, ONE_PIN.wrapping_neg());
    }
}
