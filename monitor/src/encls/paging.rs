//! Paging: `EBLOCK`, `ETRACK` and `EWB` as one call, and `ELDU`.
//!
//! Intel has the kernel drive three steps because only the kernel can make threads leave. The
//! monitor flushes every TLB itself, so it blocks a run of pages, flushes once, and seals them.

use super::seal::Cipher;
use super::{Batch, PageBytes};
use crate::enclave::Count;
use crate::error::require;
use crate::memory::epcm::{Page, Place};
use crate::platform::Platform;
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::{PageOp, page_flag, status};
use nestedsgx_abi::sgx::{ErrorCode, PAGE_SIZE};
use zerocopy::{FromZeros, IntoBytes};
use zeroize::Zeroizing;

/// How many pages share a TLB flush.
const RUN: usize = 64;

/// Room for a page in the clear, wiped a word at a time when the batch ends.
struct Scratch(Zeroizing<[u64; PAGE_SIZE as usize / 8]>);

impl Scratch {
    fn new() -> Self {
        Self(Zeroizing::new(FromZeros::new_zeroed()))
    }

    fn bytes(&mut self) -> &mut PageBytes {
        zerocopy::transmute_mut!(&mut *self.0)
    }
}

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn ewb(mut self, evicted: &mut u64) -> Result<(), Refusal> {
        let platform = self.platform;
        let cipher = self.enclave.sealer.cipher(platform)?;
        let mut scratch = Scratch::new();
        for first in (0..self.length).step_by(RUN) {
            let mut ops = [PageOp::default(); RUN];
            let ops = &mut ops[..RUN.min((self.length - first) as usize)];
            platform.read_guest(self.entry(first), ops.as_mut_bytes())?;
            for op in ops.iter_mut() {
                op.result = Refusal::status_of(self.block(op));
            }
            self.shootdown.complete();
            for op in ops.iter_mut().filter(|op| op.result == status::SUCCESS) {
                op.result = Refusal::status_of(self.write_back(op, &cipher, scratch.bytes()));
                *evicted += u64::from(op.result == status::SUCCESS);
            }
            platform.write_guest(self.entry(first), ops.as_bytes())?;
        }
        Ok(())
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
        let destination = Self::guest_page(op)?;
        // Read again: an earlier entry of this run may have named the same page.
        let page = self.enclave.page(platform, op.offset)?;
        let frame = page.frame().ok_or(Refusal::NotResident)?;
        platform.read(frame, content);
        let (version, tag) = self.enclave.sealer.seal(cipher, page.number, content)?;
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
        let cipher = self.enclave.sealer.cipher(platform)?;
        let mut scratch = Scratch::new();
        self.each(loaded, |batch, op| {
            let source = Self::guest_page(op)?;
            let page = batch.enclave.page(platform, op.offset)?;
            let Place::Evicted { version } = page.place() else {
                return Err(Refusal::WrongPage);
            };
            let content = scratch.bytes();
            platform.read_guest(source, content)?;
            cipher.open(page.number, version, content, op.tag)?;
            let frame = monitor.epc.take_filled(platform, content)?;
            // Marked as used, so that it lasts until the thread that wants it has come back.
            (page.with_place(Place::Resident(frame)).with_used(true)).store(platform);
            batch.enclave.resident += 1;
            Ok(())
        })
    }
}
