//! Paging: `EBLOCK`, `ETRACK` and `EWB` as one call, and `ELDU`.
//!
//! Intel has the kernel drive three steps because only the kernel can make threads leave. The
//! monitor flushes every TLB itself, so it blocks a run of pages, flushes once, and seals them.

use super::seal::{Binding, Cipher, next_version};
use super::{Batch, PageBytes, guest_page};
use crate::enclave::{Count, Enclave};
use crate::error::require;
use crate::memory::epcm::{Page, Place};
use crate::platform::Platform;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::migration::form;
use nestedsgx_abi::protocol::{PageOp, page_flag, status};
use nestedsgx_abi::sgx::{ErrorCode, PAGE_SIZE};
use zerocopy::FromZeros;
use zeroize::Zeroizing;

/// How many pages share a TLB flush.
pub(crate) const RUN: usize = 64;

/// Room for a page in the clear, wiped a word at a time when the batch ends.
pub(crate) struct Scratch(Zeroizing<[u64; PAGE_SIZE as usize / 8]>);

impl Scratch {
    pub fn new() -> Self {
        Self(Zeroizing::new(FromZeros::new_zeroed()))
    }

    pub fn bytes(&mut self) -> &mut PageBytes {
        zerocopy::transmute_mut!(&mut *self.0)
    }
}

/// The keys of an enclave's pages that are out.
pub(crate) struct Opener {
    own: Cipher,
    inherited: Option<Cipher>,
}

impl Opener {
    pub fn new(platform: &impl Platform, enclave: &mut Enclave) -> Result<Self, Refusal> {
        Ok(Self {
            own: enclave.sealer.cipher(platform)?,
            inherited: (enclave.inbound.as_ref()).map(|inbound| inbound.secret.page_cipher()),
        })
    }

    /// Gives the content of a page that is not resident, from the sealed copy that `op` names.
    pub fn open(
        &self,
        platform: &impl Platform,
        page: Page,
        op: &PageOp,
        content: &mut PageBytes,
    ) -> Result<(), Refusal> {
        let (cipher, version, form) = match (page.place(), &self.inherited) {
            (Place::Evicted { version }, _) => (&self.own, version, 0),
            // Where the source had no good copy the version is 0, under which nothing is sealed.
            (Place::Inherited { version }, Some(cipher)) => (cipher, version, op.flags),
            _ => return Err(Refusal::WrongPage),
        };
        match form & form::ZERO {
            0 => platform.read_guest(guest_page(op)?, content)?,
            _ => content.fill(0),
        }
        Ok(cipher.open(
            Binding::of_copy(page.number, version, form),
            content,
            op.tag,
        )?)
    }
}

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn ewb(mut self, evicted: &mut u64) -> Result<(), Refusal> {
        let platform = self.platform;
        let cipher = self.enclave.sealer.cipher(platform)?;
        let mut scratch = Scratch::new();
        let list = self.list;
        list.in_runs(platform, |ops| {
            for op in ops.iter_mut() {
                op.result = Refusal::status_of(self.block(op));
            }
            self.shootdown.complete();
            for op in ops.iter_mut().filter(|op| op.result == status::SUCCESS) {
                op.result = Refusal::status_of(self.write_back(op, &cipher, scratch.bytes()));
                *evicted += u64::from(op.result == status::SUCCESS);
            }
            Ok(())
        })
    }

    fn block(&mut self, op: &PageOp) -> Result<(), Refusal> {
        require(op.flags <= page_flag::ONLY_IDLE, Refusal::InvalidParameter)?;
        let platform = self.platform;
        let page = self.enclave.page(platform, op.offset)?;
        require(!page.is_pinned(), ErrorCode::EpcPageConflict)?;
        if op.flags == page_flag::ONLY_IDLE && page.frame().is_some() {
            require(!self.take_used(page), Refusal::RecentlyUsed)?;
        }
        self.enclave.unmap(platform, &mut self.shootdown, page);
        Ok(())
    }

    fn take_used(&self, page: Page) -> bool {
        page.with_used(false).store(self.platform);
        let linear = self.enclave.linear_pages().start + page.number;
        let views = self.enclave.views.iter(self.platform);
        views.fold(page.is_used(), |used, view| {
            view.take_accessed(linear) | used
        })
    }

    fn write_back(
        &mut self,
        op: &mut PageOp,
        cipher: &Cipher,
        content: &mut PageBytes,
    ) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self.machine;
        let destination = guest_page(op)?;
        // Read again: an earlier entry of this run may have named the same page.
        let page = self.enclave.page(platform, op.offset)?;
        let frame = page.frame().ok_or(Refusal::NotResident)?;
        platform.read(frame, content);
        let version = next_version(&mut self.enclave.sealer.last_version)?;
        let tag = cipher.seal(Binding::of_evicted(page.number, version), content)?;
        platform.write_guest(destination, content)?;
        op.tag = tag;

        page.with_place(Place::Evicted { version }).store(platform);
        self.shootdown.retire(&monitor.epc, frame);
        self.enclave.resident -= 1;
        self.enclave.count(Count::Eviction);
        Ok(())
    }

    pub(crate) fn eldu(mut self, loaded: &mut u64) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self.machine;
        let opener = Opener::new(platform, &mut self.enclave)?;
        let mut scratch = Scratch::new();
        self.each(loaded, |batch, op| {
            let page = batch.enclave.page(platform, op.offset)?;
            let content = scratch.bytes();
            opener.open(platform, page, op, content)?;
            let frame = monitor.epc.take_filled(platform, content)?;
            // Marked as used, so that it lasts until the thread that wants it has come back.
            (page.with_place(Place::Resident(frame)).with_used(true)).store(platform);
            batch.enclave.resident += 1;
            Ok(())
        })
    }
}
