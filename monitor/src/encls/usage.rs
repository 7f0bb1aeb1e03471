//! Which pages an enclave has used lately, for a guest that decides where they rest.

use crate::enclave::Enclave;
use crate::memory::epcm::Page;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use nestedsgx_abi::protocol::split::SAMPLE_PAGES;

impl Enclave {
    /// Whether the page was used since this was last asked. It needs the write lock.
    pub fn take_used(&self, platform: &impl Platform, page: Page) -> bool {
        page.with_used(false).store(platform);
        let linear = self.linear_pages().start + page.number;
        (self.views.iter(platform)).fold(page.is_used(), |used, view| {
            view.take_accessed(linear) | used
        })
    }
}

impl<P: Platform> Machine<'_, P> {
    pub(crate) fn sample_use(self, id: u64, offset: u64, to: GuestAddress) -> Result<(), Refusal> {
        let platform = self.platform;
        let enclave = self.monitor.enclaves.slot(id).write(id)?;
        let first = enclave.page_number(platform, offset)?;
        let mut bits = [0u8; SAMPLE_PAGES as usize / 8];
        (enclave.epcm).for_each(platform, first..first + SAMPLE_PAGES, |number, at, word| {
            let page = Page::from_word(number, at, word);
            let used = page.frame().is_some() && enclave.take_used(platform, page);
            bits[(number - first) as usize / 8] |= u8::from(used) << ((number - first) % 8);
        });
        drop(enclave);
        // A processor marks an entry as accessed only when it walks to it.
        platform.flush_tlbs();
        Ok(platform.write_guest(to, &bits)?)
    }
}
