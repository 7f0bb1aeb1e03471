//! `EDBGRD` and `EDBGWR`, for enclaves with the DEBUG attribute.

use crate::enclave::Enclave;
use crate::error::require;
use crate::platform::{Arguments, GuestAddress, Platform, PrivateAddress};
use crate::{Machine, Refusal};
use core::mem::offset_of;
use nestedsgx_abi::sgx::{AttributeFlags, ErrorCode, PAGE_SIZE, PageType, Tcs};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl<P: Platform> Machine<'_, P> {
    pub(crate) fn edbg(self, direction: Direction, arguments: &Arguments) -> Result<(), Refusal> {
        let (id, offset, length) = (arguments.rcx, arguments.rdx, arguments.r9);
        let buffer = GuestAddress(arguments.r8);
        require(
            length <= PAGE_SIZE - offset % PAGE_SIZE,
            Refusal::InvalidParameter,
        )?;
        let enclave = self.monitor.enclaves.slot(id).read(id)?;
        let at = self.debuggable(&enclave, direction, offset, length)?;

        let bytes = &mut [0; PAGE_SIZE as usize][..length as usize];
        match direction {
            Direction::Read => {
                self.platform.read(at, bytes);
                self.platform.write_guest(buffer, bytes)?;
            }
            Direction::Write => {
                self.platform.read_guest(buffer, bytes)?;
                self.platform.write(at, bytes);
            }
        }
        Ok(())
    }

    fn debuggable(
        self,
        enclave: &Enclave,
        direction: Direction,
        offset: u64,
        length: u64,
    ) -> Result<PrivateAddress, Refusal> {
        require(
            enclave.has(AttributeFlags::DEBUG),
            Refusal::GeneralProtection,
        )?;
        let within = offset % PAGE_SIZE;
        let page = enclave.page(self.platform, offset - within)?;
        require(!page.is(PageType::Trim), Refusal::WrongPage)?;
        require(!page.is_unaccepted(), ErrorCode::PageNotDebuggable)?;
        if page.is(PageType::Tcs) && direction == Direction::Write {
            let flags = offset_of!(Tcs, flags) as u64;
            let only_flags = within >= flags && within + length <= flags + 8;
            require(only_flags, Refusal::GeneralProtection)?;
        }
        if direction == Direction::Write {
            enclave.check_changeable()?;
            enclave.note_write(self.platform, page.number);
        }
        Ok(page.frame().ok_or(Refusal::NotResident)?.plus(within))
    }
}
