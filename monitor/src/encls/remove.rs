//! `EREMOVE`, of some pages or of a whole enclave.

use super::Batch;
use crate::error::require;
use crate::memory::epcm::Page;
use crate::memory::shootdown::Shootdown;
use crate::platform::Platform;
use crate::{Machine, Refusal};
use core::ops::ControlFlow;
use nestedsgx_abi::protocol::{PageOp, page_flag};
use nestedsgx_abi::sgx::{ErrorCode, PageType};

/// How many pages one `DESTROY` removes. It bounds how long the guest's interrupts wait.
const DESTROY_STEP: u64 = 4096;

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn eremove(&mut self, op: &PageOp) -> Result<(), Refusal> {
        require(
            op.flags <= page_flag::ONLY_TRIMMED,
            Refusal::InvalidParameter,
        )?;
        let Machine { platform, monitor } = self.machine;
        self.enclave.check_changeable()?;
        let page = self.enclave.page(platform, op.offset)?;
        if !page.is_accepted(PageType::Trim) {
            require(op.flags != page_flag::ONLY_TRIMMED, Refusal::WrongPage)?;
            require(!self.enclave.is_running(platform), ErrorCode::EnclaveAct)?;
        }
        self.enclave.unmap(platform, &mut self.shootdown, page);
        self.enclave.note_write(platform, page.number);
        page.erase(platform);
        // A migration's source gave the count.
        self.enclave.pages = self.enclave.pages.saturating_sub(1);
        if let Some(frame) = page.frame() {
            self.shootdown.retire(&monitor.epc, frame);
            self.enclave.resident -= 1;
        }
        Ok(())
    }
}

impl<P: Platform> Machine<'_, P> {
    pub(crate) fn destroy(self, id: u64) -> Result<(), Refusal> {
        let Machine { platform, monitor } = self;
        let slot = monitor.enclaves.slot(id);
        let mut enclave = slot.lock();
        require(id != 0 && enclave.id == id, Refusal::NoEnclave)?;
        require(!enclave.is_running(platform), ErrorCode::EnclaveAct)?;
        while let Some(view) = enclave.views.iter(platform).next() {
            enclave.views.remove(self, view);
        }
        slot.publish_spaces(platform, &enclave);

        let mut shootdown = Shootdown::new(platform);
        let mut removed = 0;
        let rest = enclave.teardown.unwrap_or(0)..u64::MAX;
        enclave.teardown = enclave.epcm.scan(platform, rest, |number, at, word| {
            if removed == DESTROY_STEP {
                return ControlFlow::Break(number);
            }
            removed += 1;
            if let Some(frame) = Page::from_word(number, at, word).frame() {
                shootdown.retire(&monitor.epc, frame);
            }
            ControlFlow::Continue(())
        });
        require(enclave.teardown.is_none(), Refusal::Incomplete)?;

        let copies = enclave.outbound.as_ref().map(|outbound| outbound.copies);
        let known = enclave.inbound.as_ref().map(|inbound| inbound.known);
        let clean_pages =
            Some(enclave.clean_pages).filter(|clean_pages| !clean_pages.is_rootless());
        for tree in [Some(enclave.epcm), copies, known, clean_pages]
            .into_iter()
            .flatten()
        {
            tree.free(platform, &monitor.metadata, &mut shootdown);
        }
        drop(shootdown);
        slot.vacate(enclave);
        Ok(())
    }
}
