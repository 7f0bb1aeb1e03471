//! The leaves that a kernel calls. Each makes the SDM's checks in the SDM's order.

pub(crate) mod build;
pub(crate) mod debug;
pub(crate) mod modify;
pub(crate) mod paging;
pub(crate) mod remove;
pub(crate) mod seal;
mod sigstruct;

use crate::enclave::Enclave;
use crate::error::require;
use crate::memory::shootdown::Shootdown;
use crate::platform::{Arguments, GuestAddress, Platform};
use crate::{Machine, Refusal};
use core::ops::Deref;
use nestedsgx_abi::protocol::{MAX_BATCH, PageOp};
use nestedsgx_abi::sgx::PAGE_SIZE;
use spin::RwLockWriteGuard;

pub(crate) type PageBytes = [u8; PAGE_SIZE as usize];

/// A call on a list of pages, with its enclave locked.
pub(crate) struct Batch<'a, P: Platform> {
    // Fields are dropped in this order, so the TLBs are flushed before the lock is released.
    pub shootdown: Shootdown<'a, P>,
    pub enclave: RwLockWriteGuard<'a, Enclave>,
    machine: Machine<'a, P>,
    list: u64,
    length: u64,
}

impl<'a, P: Platform> Deref for Batch<'a, P> {
    type Target = Machine<'a, P>;

    fn deref(&self) -> &Self::Target {
        &self.machine
    }
}

impl<'a, P: Platform> Batch<'a, P> {
    /// Takes the call's arguments, and leaves a count of zero in RCX.
    pub fn open(machine: Machine<'a, P>, arguments: &mut Arguments) -> Result<Self, Refusal> {
        let (id, list, length) = (arguments.rcx, arguments.rdx, arguments.r8);
        arguments.rcx = 0;
        require(length <= MAX_BATCH, Refusal::InvalidParameter)?;
        let end = list.checked_add(length * size_of::<PageOp>() as u64);
        require(end.is_some(), Refusal::InvalidAddress)?;
        Ok(Self {
            shootdown: Shootdown::new(machine.platform),
            enclave: machine.monitor.enclaves.slot(id).write(id)?,
            machine,
            list,
            length,
        })
    }

    /// Applies `leaf` to each entry until one fails, and counts the others in `done`.
    pub fn each(
        mut self,
        done: &mut u64,
        mut leaf: impl FnMut(&mut Self, &PageOp) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for index in 0..self.length {
            let op = self.platform.guest_value(self.entry(index))?;
            leaf(&mut self, &op)?;
            *done += 1;
        }
        Ok(())
    }

    const fn entry(&self, index: u64) -> GuestAddress {
        GuestAddress(self.list + index * size_of::<PageOp>() as u64)
    }

    /// The guest's page that an entry names.
    fn guest_page(op: &PageOp) -> Result<GuestAddress, Refusal> {
        require(op.address % PAGE_SIZE == 0, Refusal::GeneralProtection)?;
        Ok(GuestAddress(op.address))
    }
}
