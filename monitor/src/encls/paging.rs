//! Paging: `EBLOCK`, `ETRACK` and `EWB` as one call, and `ELDU`.
//!
//! Intel has the kernel drive three steps because only the kernel can make threads leave. The
//! monitor flushes every TLB itself, so it blocks a run of pages, flushes once, and encrypts them.

use super::page_cipher::{Binding, Cipher, Forms, Scratch, next_version};
use super::{Batch, guest_page};
use crate::enclave::{Count, Enclave};
use crate::error::require;
use crate::memory::epcm::{Page, Place};
use crate::memory::tree::Tree;
use crate::platform::Platform;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::form::{CLEAR, KEPT, ZERO};
use nestedsgx_abi::protocol::page_flag::ONLY_IDLE;
use nestedsgx_abi::protocol::split::{HAS_COPY, WITH_PAGER};
use nestedsgx_abi::protocol::{PageOp, status};
use nestedsgx_abi::sgx::{ErrorCode, PAGE_SIZE};

/// How many pages share a TLB flush.
pub(crate) const RUN: usize = 64;

/// The keys of an enclave's pages that are out.
pub(crate) struct Decryptor {
    own: Cipher,
    inherited: Option<Cipher>,
}

impl Decryptor {
    pub fn new(platform: &impl Platform, enclave: &mut Enclave) -> Result<Self, Refusal> {
        Ok(Self {
            own: enclave.page_key.cipher(platform)?,
            inherited: (enclave.inbound.as_ref()).map(|inbound| inbound.secret.page_cipher()),
        })
    }

    /// Gives the content of a page that is not resident, from the encrypted copy that `op` names.
    pub fn decrypt(
        &self,
        platform: &impl Platform,
        page: Page,
        op: &PageOp,
        scratch: &mut Scratch,
    ) -> Result<(), Refusal> {
        let (cipher, version, form) = match (page.place(), &self.inherited) {
            (Place::Evicted { version }, _) => (&self.own, version, op.flags & (ZERO | CLEAR)),
            // Where the source had no good copy the version is 0, under which nothing is encrypted.
            (Place::Inherited { version }, Some(cipher)) => (cipher, version, op.flags),
            _ => return Err(Refusal::WrongPage),
        };
        match form & ZERO {
            0 => platform.read_guest(guest_page(op)?, scratch.content())?,
            _ => scratch.content().fill(0),
        }
        Ok(cipher.decrypt(Binding::new(page.number, version, form), scratch, op.tag)?)
    }
}

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn evict(mut self, evicted: &mut u64) -> Result<(), Refusal> {
        let platform = self.platform;
        let cipher = self.enclave.page_key.cipher(platform)?;
        let flags = ONLY_IDLE | WITH_PAGER | HAS_COPY;
        let mut scratch = Scratch::new();
        let list = self.list;
        list.in_runs(platform, |ops| {
            for op in ops.iter_mut() {
                let known = require(op.flags & !flags == 0, Refusal::InvalidParameter);
                op.result = Refusal::status_of(known.and_then(|()| self.block(op)));
            }
            self.shootdown.complete();
            for op in ops.iter_mut().filter(|op| op.result == status::SUCCESS) {
                let form = self.write_back(op, &cipher, &mut scratch);
                op.flags = form.unwrap_or(op.flags);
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
        cipher: &Cipher,
        scratch: &mut Scratch,
    ) -> Result<u64, Refusal> {
        let Machine { platform, monitor } = self.machine;
        let destination = guest_page(op)?;
        // Read again: an earlier entry of this run may have named the same page.
        let page = self.enclave.page(platform, op.offset)?;
        let frame = page.frame().ok_or(Refusal::NotResident)?;
        let clean = self.enclave.clean_pages.get(platform, page.number);
        let (page, form) = if clean != 0 && op.flags & HAS_COPY != 0 {
            (page.with_place_of(clean), KEPT)
        } else {
            platform.read(frame, scratch.content());
            // Asked after the page is read, so that no call outlasts the policy that allowed it.
            let forms = Forms {
                zero: op.flags & WITH_PAGER != 0 && monitor.keys.shows_zero_pages(),
                clear: op.flags & WITH_PAGER != 0,
            };
            let form = forms.choose(page, scratch.content());
            let version = next_version(&mut self.enclave.page_key.last_version)?;
            let tag = cipher.encrypt(Binding::new(page.number, version, form), scratch)?;
            if form != ZERO {
                platform.write_guest(destination, scratch.content())?;
            }
            op.tag = tag;
            (page.with_place(Place::Evicted { version }), form)
        };
        page.store(platform);
        self.enclave.clean_pages.erase(platform, page.number);
        self.shootdown.retire(&monitor.epc, frame);
        self.enclave.resident -= 1;
        self.enclave.count(Count::Eviction);
        Ok(form)
    }

    pub(crate) fn load(mut self, loaded: &mut u64) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self.machine;
        let decryptor = Decryptor::new(platform, &mut self.enclave)?;
        let mut scratch = Scratch::new();
        self.each(loaded, |batch, op| {
            let page = batch.enclave.page(platform, op.offset)?;
            decryptor.decrypt(platform, page, op, &mut scratch)?;
            let frame = monitor.epc.take_filled(platform, scratch.content())?;
            // Marked as used, so that it lasts until the thread that wants it has come back.
            (page.with_place(Place::Resident(frame)).with_used(true)).store(platform);
            batch.enclave.resident += 1;
            if op.flags & WITH_PAGER != 0 {
                // With no room to watch it, the page is only written out once more.
                let _ = batch.mark_clean(page);
            }
            Ok(())
        })
    }

    /// `page` is as it was before it was loaded. No shadow table has it yet.
    fn mark_clean(&mut self, page: Page) -> Result<(), Refusal> {
        let (platform, pool) = (self.platform, &self.machine.monitor.metadata);
        if self.enclave.clean_pages.is_rootless() {
            let pages = self.enclave.size / PAGE_SIZE;
            self.enclave.clean_pages = Tree::new(pool.take_zeroed(platform)?, pages);
        }
        let at = self
            .enclave
            .clean_pages
            .reach(platform, pool, page.number)?;
        platform.store(at, page.word());
        Ok(())
    }
}
