//! The leaves that a kernel calls. Each makes the SDM's checks in the SDM's order.

pub(crate) mod build;
pub(crate) mod debug;
pub(crate) mod modify;
pub(crate) mod page_cipher;
pub(crate) mod paging;
pub(crate) mod remove;
mod sigstruct;
mod usage;

use crate::error::require;
use crate::lease::Exclusive;
use crate::memory::shootdown::Shootdown;
use crate::platform::{Arguments, GuestAddress, Platform};
use crate::{Machine, Refusal};
use core::ops::Deref;
use nestedsgx_abi::protocol::{MAX_BATCH, PageOp};
use nestedsgx_abi::sgx::PAGE_SIZE;
use paging::RUN;
use zerocopy::IntoBytes;

pub(crate) type PageBytes = [u8; PAGE_SIZE as usize];

/// The guest's page that an entry names.
pub(crate) fn guest_page(op: &PageOp) -> Result<GuestAddress, Refusal> {
    require(op.address % PAGE_SIZE == 0, Refusal::GeneralProtection)?;
    Ok(GuestAddress(op.address))
}

/// An array of entries in the guest's memory.
#[derive(Clone, Copy)]
pub(crate) struct OpList {
    at: GuestAddress,
    length: u64,
}

impl OpList {
    pub fn new(at: GuestAddress, length: u64) -> Result<Self, Refusal> {
        require(length <= MAX_BATCH, Refusal::InvalidParameter)?;
        let end = at.0.checked_add(length * size_of::<PageOp>() as u64);
        require(end.is_some(), Refusal::InvalidAddress).map(|()| Self { at, length })
    }

    const fn entry(self, index: u64) -> GuestAddress {
        GuestAddress(self.at.0 + index * size_of::<PageOp>() as u64)
    }

    /// Copies in a run of entries at a time, and writes it back as `action` leaves it.
    pub fn in_runs(
        self,
        platform: &impl Platform,
        mut action: impl FnMut(&mut [PageOp]) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for first in (0..self.length).step_by(RUN) {
            let mut ops = [PageOp::default(); RUN];
            let ops = &mut ops[..RUN.min((self.length - first) as usize)];
            platform.read_guest(self.entry(first), ops.as_mut_bytes())?;
            action(ops)?;
            platform.write_guest(self.entry(first), ops.as_bytes())?;
        }
        Ok(())
    }
}

/// A call on a list of pages, with its enclave locked.
pub(crate) struct Batch<'a, P: Platform> {
    // Fields are dropped in this order, so the TLBs are flushed before the lock is released.
    pub shootdown: Shootdown<'a, P>,
    pub enclave: Exclusive<'a>,
    machine: Machine<'a, P>,
    list: OpList,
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
        let id = core::mem::take(&mut arguments.rcx);
        let list = OpList::new(GuestAddress(arguments.rdx), arguments.r8)?;
        Ok(Self {
            shootdown: Shootdown::new(machine.platform),
            enclave: machine.monitor.enclaves.slot(id).write(id)?,
            machine,
            list,
        })
    }

    /// Applies `leaf` to each entry until one fails, and counts the others in `done`.
    pub fn each(
        mut self,
        done: &mut u64,
        mut leaf: impl FnMut(&mut Self, &PageOp) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for index in 0..self.list.length {
            let op = self.platform.guest_value(self.list.entry(index))?;
            leaf(&mut self, &op)?;
            *done += 1;
        }
        Ok(())
    }
}
