//! What an enclave keeps of a migration: on the source which copies of its pages are still good,
//! and on the destination which of its addresses are known.

use super::secret::Secret;
use crate::Refusal;
use crate::enclave::Enclave;
use crate::error::require;
use crate::memory::tree::Tree;
use crate::platform::Platform;
use nestedsgx_abi::protocol::migration::GROUP;
use nestedsgx_abi::protocol::migration::refusal::{FROZEN, UNLEARNED};
use nestedsgx_abi::sgx::PAGE_SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunState {
    Running,
    /// No thread may enter, and some may not have left yet.
    Stopping,
    /// No byte of the enclave changes for as long as this `Outbound` lasts.
    Frozen,
}

pub(crate) struct Outbound {
    pub session: u64,
    /// Belongs to this enclave and this session, so each migration is a new epoch of page keys.
    pub secret: Secret,
    pub run_state: RunState,
    pub skips_zero_pages: bool,
    pub last_version: u64,
    /// For each page, the version of a copy that it still equals. A page that has one is in no
    /// shadow table as writable.
    pub copies: Tree,
}

pub(crate) struct Inbound {
    /// The source's. Here it only opens pages and checks descriptions.
    pub secret: Secret,
    pub started: bool,
    /// The groups below this are known.
    pub known_below: u64,
    /// So are those that have a word here.
    pub known: Tree,
}

impl Inbound {
    pub fn knows(&self, platform: &impl Platform, group: u64) -> bool {
        group < self.known_below || self.known.get(platform, group) != 0
    }
}

impl Enclave {
    pub const fn groups(&self) -> u64 {
        (self.size / PAGE_SIZE).div_ceil(GROUP)
    }

    /// Whether a migration bars entry and change.
    pub fn is_held(&self) -> bool {
        (self.outbound.as_ref()).is_some_and(|outbound| outbound.run_state != RunState::Running)
            || self
                .inbound
                .as_ref()
                .is_some_and(|inbound| !inbound.started)
    }

    pub fn check_changeable(&self) -> Result<(), Refusal> {
        require(!self.is_held(), Refusal::Migration(FROZEN))
    }

    /// Nothing may be added where the source may have had a page.
    pub fn check_known(&self, platform: &impl Platform, number: u64) -> Result<(), Refusal> {
        let known =
            (self.inbound.as_ref()).is_none_or(|inbound| inbound.knows(platform, number / GROUP));
        require(known, Refusal::Migration(UNLEARNED))
    }

    pub fn is_wholly_known(&self) -> bool {
        (self.inbound.as_ref()).is_none_or(|inbound| inbound.known_below >= self.groups())
    }

    /// The version of the page's good copy, or 0.
    pub fn copy_of(&self, platform: &impl Platform, number: u64) -> u64 {
        (self.outbound.as_ref()).map_or(0, |outbound| outbound.copies.get(platform, number))
    }

    /// Whether a write to the page must fault, so that a copy of it stops being good.
    pub fn is_watched(&self, platform: &impl Platform, number: u64) -> bool {
        self.copy_of(platform, number) != 0 || self.clean_pages.get(platform, number) != 0
    }

    /// Call it before a page is written or removed, in the same hold of the enclave's lock.
    pub fn note_write(&self, platform: &impl Platform, number: u64) {
        self.clean_pages.erase(platform, number);
        if let Some(outbound) = &self.outbound {
            outbound.copies.erase(platform, number);
        }
    }
}
