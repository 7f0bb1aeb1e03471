//! Paging: `EBLOCK`, `ETRACK` and `EWB` as one call, and `ELDU`. `SPILL` and `RECALL` are the same two
//! for a guest that keeps each page's form, and so can be spared bytes and writes.
//!
//! Intel has the kernel drive three steps because only the kernel can make threads leave. The
//! monitor flushes every TLB itself, so it blocks a run of pages, flushes once, and seals them.

use super::seal::{Binding, Cipher, Forms, Scratch, next_version};
use super::{Batch, guest_page};
use crate::enclave::{Count, Enclave};
use crate::error::require;
use crate::memory::epcm::{Page, Place};
use crate::memory::tree::Tree;
use crate::platform::Platform;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::form::{CLEAR, KEPT, ZERO};
use nestedsgx_abi::protocol::page_flag::ONLY_IDLE;
use nestedsgx_abi::protocol::split::HAS_COPY;
use nestedsgx_abi::protocol::{PageOp, status};
use nestedsgx_abi::sgx::{ErrorCode, PAGE_SIZE};

/// How many pages share a TLB flush.
pub(crate) const RUN: usize = 64;

/// Which pair of calls the guest made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Paging {
    Plain,
    Split,
}

/// The keys of an enclave's pages that are out.
pub(crate) struct Opener {
    own: Cipher,
    inherited: Option<Cipher>,
    /// The bits of an entry's flags that give the form of a page which was evicted here.
    own_forms: u64,
}

impl Opener {
    pub fn new(
        platform: &impl Platform,
        enclave: &mut Enclave,
        paging: Paging,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            own: enclave.sealer.cipher(platform)?,
            inherited: (enclave.inbound.as_ref()).map(|inbound| inbound.secret.page_cipher()),
            own_forms: if paging == Paging::Split {
                ZERO | CLEAR
            } else {
                0
            },
        })
    }

    /// Gives the content of a page that is not resident, from the sealed copy that `op` names.
    pub fn open(
        &self,
        platform: &impl Platform,
        page: Page,
        op: &PageOp,
        scratch: &mut Scratch,
    ) -> Result<(), Refusal> {
        let (cipher, version, form) = match (page.place(), &self.inherited) {
            (Place::Evicted { version }, _) => (&self.own, version, op.flags & self.own_forms),
            // Where the source had no good copy the version is 0, under which nothing is sealed.
            (Place::Inherited { version }, Some(cipher)) => (cipher, version, op.flags),
            _ => return Err(Refusal::WrongPage),
        };
        match form & ZERO {
            0 => platform.read_guest(guest_page(op)?, scratch.content())?,
            _ => scratch.content().fill(0),
        }
        Ok(cipher.open(Binding::new(page.number, version, form), scratch, op.tag)?)
    }
}

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn evict(mut self, paging: Paging, evicted: &mut u64) -> Result<(), Refusal> {
        let platform = self.platform;
        let cipher = self.enclave.sealer.cipher(platform)?;
        let flags = ONLY_IDLE | if paging == Paging::Split { HAS_COPY } else { 0 };
        let mut scratch = Scratch::new();
        let list = self.list;
        list.in_runs(platform, |ops| {
            for op in ops.iter_mut() {
                let known = require(op.flags & !flags == 0, Refusal::InvalidParameter);
                op.result = Refusal::status_of(known.and_then(|()| self.block(op)));
            }
            self.shootdown.complete();
            for op in ops.iter_mut().filter(|op| op.result == status::SUCCESS) {
                let form = self.write_back(op, paging, &cipher, &mut scratch);
                if let (Paging::Split, Ok(form)) = (paging, form) {
                    op.flags = form;
                }
                op.result = Refusal::status_of(form.map(drop));
                *evicted += u64::from(op.result == status::SUCCESS);
            }
            Ok(())
        })
    }

    fn block(&mut self, op: &PageOp) -> Result<(), Refusal> {
        let platform = self.platform;
        let page = self.enclave.page(platform, op.offset)?;
        require(!page.is_pinned(), ErrorCode::EpcPageConflict)?;
        if op.flags & ONLY_IDLE != 0 && page.frame().is_some() {
            require(
                !self.enclave.take_used(platform, page),
                Refusal::RecentlyUsed,
            )?;
        }
        self.enclave.unmap(platform, &mut self.shootdown, page);
        Ok(())
    }

    /// Returns the copy's form.
    fn write_back(
        &mut self,
        op: &mut PageOp,
        paging: Paging,
        cipher: &Cipher,
        scratch: &mut Scratch,
    ) -> Result<u64, Refusal> {
        let Machine { platform, monitor } = self.machine;
        let destination = guest_page(op)?;
        // Read again: an earlier entry of this run may have named the same page.
        let page = self.enclave.page(platform, op.offset)?;
        let frame = page.frame().ok_or(Refusal::NotResident)?;
        let home = self.enclave.homes.get(platform, page.number);
        let (page, form) = if home != 0 && op.flags & HAS_COPY != 0 {
            (page.with_place_of(home), KEPT)
        } else {
            platform.read(frame, scratch.content());
            // Asked after the page is read, so that no call outlasts the policy that allowed it.
            let forms = Forms {
                zero: paging == Paging::Split && monitor.keys.shows_zero_pages(),
                clear: paging == Paging::Split,
            };
            let form = forms.choose(page, scratch.content());
            let version = next_version(&mut self.enclave.sealer.last_version)?;
            let tag = cipher.seal(Binding::new(page.number, version, form), scratch)?;
            if form != ZERO {
                platform.write_guest(destination, scratch.content())?;
            }
            op.tag = tag;
            (page.with_place(Place::Evicted { version }), form)
        };
        page.store(platform);
        self.enclave.homes.erase(platform, page.number);
        self.shootdown.retire(&monitor.epc, frame);
        self.enclave.resident -= 1;
        self.enclave.count(Count::Eviction);
        Ok(form)
    }

    pub(crate) fn load(mut self, paging: Paging, loaded: &mut u64) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self.machine;
        let opener = Opener::new(platform, &mut self.enclave, paging)?;
        let mut scratch = Scratch::new();
        self.each(loaded, |batch, op| {
            let page = batch.enclave.page(platform, op.offset)?;
            opener.open(platform, page, op, &mut scratch)?;
            let frame = monitor.epc.take_filled(platform, scratch.content())?;
            // Marked as used, so that it lasts until the thread that wants it has come back.
            (page.with_place(Place::Resident(frame)).with_used(true)).store(platform);
            batch.enclave.resident += 1;
            if paging == Paging::Split {
                // With no room to watch it, the page is only written out once more.
                let _ = batch.remember_home(page);
            }
            Ok(())
        })
    }

    /// `page` is as it was before it was loaded. No shadow table has it yet.
    fn remember_home(&mut self, page: Page) -> Result<(), Refusal> {
        let (platform, pool) = (self.platform, &self.machine.monitor.metadata);
        if self.enclave.homes.is_rootless() {
            let pages = self.enclave.size / PAGE_SIZE;
            self.enclave.homes = Tree::new(pool.take_zeroed(platform)?, pages);
        }
        let at = self.enclave.homes.reach(platform, pool, page.number)?;
        platform.store(at, page.word());
        Ok(())
    }
}
