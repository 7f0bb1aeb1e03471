//! The leaf by which an enclave marks pages as needing integrity only. Nothing else sets that mark.

use super::Thread;
use crate::enclave::Enclave;
use crate::error::require;
use crate::memory::epcm::Page;
use crate::platform::Platform;
use nestedsgx_abi::sgx::pkey::EINVAL;
use nestedsgx_abi::sgx::{Registers, protection};

impl<P: Platform> Thread<'_, P> {
    pub(super) fn set_protection(&self, enclave: &mut Enclave) -> Result<u64, i64> {
        let platform = self.machine.platform;
        let Registers { rbx, rcx, rdx, .. } = self.context.registers;
        require(rdx <= protection::INTEGRITY_ONLY, EINVAL)?;
        let pages = self.regular_pages(enclave, rbx, rcx)?;
        enclave.epcm.for_each(platform, pages, |number, at, word| {
            let page = Page::from_word(number, at, word);
            (page.with_integrity_only(rdx == protection::INTEGRITY_ONLY)).store(platform);
        });
        Ok(0)
    }
}
