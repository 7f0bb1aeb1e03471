//! The kernel's half of SGX2: `EAUG`, `EMODPR` and `EMODT`.
//!
//! The batch flushes every TLB before it lets go of the enclave, so tracking is always complete
//! by the time that `EACCEPT` can look.

use super::Batch;
use super::build::is_readable_if_writable;
use crate::Refusal;
use crate::error::require;
use crate::memory::epcm::Page;
use crate::platform::Platform;
use nestedsgx_abi::protocol::PageOp;
use nestedsgx_abi::sgx::{AttributeFlags, ErrorCode, PAGE_SIZE, PageType, SecInfoFlags};

const GP: Refusal = Refusal::GeneralProtection;

impl<P: Platform> Batch<'_, P> {
    pub(crate) fn eaug(&mut self, op: &PageOp) -> Result<(), Refusal> {
        require(self.enclave.has(AttributeFlags::INIT), GP)?;
        let flags = (SecInfoFlags::RW | SecInfoFlags::PENDING).with_type(PageType::Reg);
        self.add_page(op.offset, flags, &[0; PAGE_SIZE as usize])
    }

    pub(crate) fn emodpr(&mut self, op: &PageOp) -> Result<(), Refusal> {
        let keep = SecInfoFlags::from_bits(op.flags).ok_or(GP)?;
        require(is_readable_if_writable(keep), GP)?;
        let page = self.enclave.page(self.platform, op.offset)?;
        require(!page.is_unaccepted(), ErrorCode::PageNotModifiable)?;
        require(page.is(PageType::Reg), Refusal::WrongPage)?;
        self.change(
            page,
            (page.flags() - (SecInfoFlags::RWX - keep)) | SecInfoFlags::PR,
        )
    }

    pub(crate) fn emodt(&mut self, op: &PageOp) -> Result<(), Refusal> {
        let to = SecInfoFlags::from_bits(op.flags)
            .and_then(SecInfoFlags::page_type)
            .filter(|&to| to != PageType::Reg)
            .ok_or(GP)?;
        let page = self.enclave.page(self.platform, op.offset)?;
        let possible = page.is(PageType::Reg) || (page.is(PageType::Tcs) && to == PageType::Trim);
        require(possible, Refusal::WrongPage)?;
        require(!page.is_unaccepted(), ErrorCode::PageNotModifiable)?;
        self.change(page, SecInfoFlags::MODIFIED.with_type(to))
    }

    fn change(&mut self, page: Page, flags: SecInfoFlags) -> Result<(), Refusal> {
        require(self.enclave.has(AttributeFlags::INIT), GP)?;
        self.enclave.check_changeable()?;
        // The monitor writes to a pinned page at the thread's next exit, with no further check.
        let harmless = !page.is_pinned() || flags.contains(SecInfoFlags::RW);
        require(harmless, ErrorCode::EpcPageConflict)?;
        let platform = self.platform;
        self.enclave.unmap(platform, &mut self.shootdown, page);
        page.with_flags(flags).store(platform);
        Ok(())
    }
}
