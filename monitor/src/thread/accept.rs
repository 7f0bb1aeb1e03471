//! The enclave's half of SGX2: `EACCEPT`, `EACCEPTCOPY` and `EMODPE`.
//!
//! These only widen access, so no TLB needs a flush: a narrower shadow entry faults and is filled
//! again.

use super::Thread;
use super::leaves::{Outcome, check_address};
use crate::enclave::Enclave;
use crate::encls::build::is_readable_if_writable;
use crate::error::{Fault, is_zero, require};
use crate::memory::access::Access;
use crate::platform::{Platform, PrivateAddress};
use nestedsgx_abi::sgx::{
    ErrorCode, PAGE_SIZE, PageType, Registers, SecInfo, SecInfoFlags as Flags, Tcs, TcsFlags,
};
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

const GP: Fault = Fault::GP;
const MISMATCH: Outcome = Err(ErrorCode::PageAttributesMismatch);
const UNACCEPTED: Flags = Flags::PENDING.union(Flags::MODIFIED).union(Flags::PR);

impl<P: Platform> Thread<'_, P> {
    /// The SECINFO at RBX.
    fn secinfo(&self, enclave: &Enclave) -> Result<Flags, Fault> {
        let at = self.operand(enclave, self.context.registers.rbx, 64, Access::Read)?;
        let secinfo: SecInfo = self.machine.platform.value(at);
        require(is_zero(secinfo.reserved.as_bytes()), GP)?;
        Flags::from_bits(secinfo.flags).ok_or(GP)
    }

    pub(super) fn eaccept(&self, enclave: &mut Enclave) -> Result<Outcome, Fault> {
        let platform = self.machine.platform;
        let expected = self.secinfo(enclave)?;
        let change = expected & UNACCEPTED;
        let legal = match expected.page_type() {
            Some(PageType::Reg) => !change.is_empty() && !change.contains(Flags::MODIFIED),
            Some(PageType::Tcs | PageType::Trim) => change == Flags::MODIFIED,
            None => false,
        };
        let target = self.target(enclave, self.context.registers.rcx, PAGE_SIZE, Access::Read)?;
        require(legal, GP)?;
        let page = target.page;
        if page.flags() - Flags::PR != expected - Flags::PR {
            return Ok(MISMATCH);
        }
        if page.is(PageType::Tcs) {
            require(is_fresh_tcs(platform, target.resident()?), GP)?;
        }
        page.with_flags(page.flags() - UNACCEPTED).store(platform);
        Ok(Ok(()))
    }

    pub(super) fn eacceptcopy(&self, enclave: &mut Enclave) -> Result<Outcome, Fault> {
        let platform = self.machine.platform;
        let Registers { rcx, rdx, .. } = self.context.registers;
        check_address(enclave, rcx, PAGE_SIZE)?;
        check_address(enclave, rdx, PAGE_SIZE)?;
        let wanted = self.secinfo(enclave)?;
        require(
            is_readable_if_writable(wanted) && wanted.page_type() == Some(PageType::Reg),
            GP,
        )?;
        let target = self.target(enclave, rcx, PAGE_SIZE, Access::Write)?;
        let source = self.operand(enclave, rdx, PAGE_SIZE, Access::Read)?;
        if target.page.flags() != (Flags::RW | Flags::PENDING).with_type(PageType::Reg) {
            return Ok(MISMATCH);
        }
        let content: Zeroizing<[u64; 512]> = Zeroizing::new(platform.value(source));
        platform.write(target.resident()?, content.as_bytes());
        target.page.with_flags(wanted - UNACCEPTED).store(platform);
        Ok(Ok(()))
    }

    pub(super) fn emodpe(&self, enclave: &mut Enclave) -> Result<(), Fault> {
        check_address(enclave, self.context.registers.rcx, PAGE_SIZE)?;
        let more = self.secinfo(enclave)? & Flags::RWX;
        let target = self.target(enclave, self.context.registers.rcx, PAGE_SIZE, Access::Read)?;
        let page = target.check(target.page.is_accepted(PageType::Reg))?.page;
        require(is_readable_if_writable(page.flags() | more), GP)?;
        (page.with_flags(page.flags() | more)).store(self.machine.platform);
        Ok(())
    }
}

fn is_fresh_tcs(platform: &impl Platform, frame: PrivateAddress) -> bool {
    let tcs: Tcs = platform.value(frame);
    let mut reserved = (size_of::<Tcs>() as u64..PAGE_SIZE).step_by(8);
    reserved.all(|offset| platform.load(frame.plus(offset)) == 0)
        && tcs.flags & TcsFlags::DBGOPTIN.bits() == 0
        // The SDM wants a free frame, but Intel's own tests accept a TCS that is all zeros.
        && tcs.cssa < tcs.nssa.max(1)
        && tcs.aep == 0
        && tcs.state == 0
}
