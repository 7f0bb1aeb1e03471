//! `EENTER` and `ERESUME`, with AEX-Notify.

use super::pkey::Rights;
use super::ssa::{FramePages, SsaFrame};
use super::xstate::VectorState;
use super::{Stop, Thread, rflags};
use crate::Machine;
use crate::enclave::{Count, Enclave, Slot};
use crate::error::{Fault, require};
use crate::memory::access::{Access, Target};
use crate::memory::is_canonical;
use crate::memory::view::View;
use crate::platform::Platform;
use nestedsgx_abi::protocol::{Context, need, vector};
use nestedsgx_abi::sgx::{AttributeFlags, ENCLU, PAGE_SIZE, PageType, Tcs, TcsFlags, enclu};

const GP: Fault = Fault::GP;

/// Where and how a thread begins.
struct Start {
    context: Context,
    ssa: SsaFrame,
    cssa: u32,
    /// The PKRU that an AEX saved.
    rights: Option<Rights>,
}

/// An entry that holds its TCS, and may still fault.
struct Entry<'a, 'b, P> {
    machine: Machine<'a, P>,
    enclave: &'b Enclave,
    view: View<'a, P>,
    tcs: &'b Tcs,
    outside: &'b Context,
}

impl<'a, P: Platform> Thread<'a, P> {
    /// Also returns the debug exception that is due before the first instruction, if any.
    pub(super) fn enter(
        machine: Machine<'a, P>,
        slot: &'a Slot,
        enclave: &Enclave,
        space: u64,
        outside: &Context,
        vectors: &mut VectorState,
    ) -> Result<(Self, Option<Stop>), Fault> {
        let platform = machine.platform;
        let (leaf, address) = (outside.registers.rax as u32, outside.registers.rbx);
        require(matches!(leaf, enclu::EENTER | enclu::ERESUME), GP)?;
        require(
            address % PAGE_SIZE == 0 && is_canonical(outside.registers.rcx),
            GP,
        )?;
        require(!enclave.is_held(), Fault::page(address, 0, need::RETRY))?;
        let view = enclave.views.find(platform, space);
        let target = Target::mapped(platform, enclave, view, address, Access::Write)?;
        target
            .check(target.page.is_accepted(PageType::Tcs))?
            .resident()?;
        require(enclave.has(AttributeFlags::INIT), GP)?;
        // The TCS was mapped, so there is a view.
        let view = view.ok_or(GP)?;
        // Pinned before it is read, since a thread that is leaving it still changes CSSA.
        let tcs_page = target.page.pin(platform).ok_or(GP)?;
        let tcs: Tcs = platform.value(tcs_page.frame);

        let entry = Entry {
            machine,
            enclave,
            view,
            tcs: &tcs,
            outside,
        };
        let start = match entry.start(leaf, vectors) {
            Ok(start) => start,
            Err(fault) => {
                tcs_page.release(platform);
                return Err(fault);
            }
        };

        view.count_thread(1);
        enclave.count(match leaf {
            enclu::EENTER => Count::Eenter,
            _ => Count::Eresume,
        });
        let of_tcs: Rights = zerocopy::transmute!(tcs.state);
        let rights = (enclave.keys).at_entry(start.rights, of_tcs, outside.pkru);
        let mut thread = Self {
            machine,
            slot,
            view,
            xfrm: enclave.identity.attributes.xfrm,
            context: Context {
                pkru: rights.pkru,
                ..start.context
            },
            outside: *outside,
            tcs,
            tcs_page,
            ssa: start.ssa,
            opted_in: tcs.flags & TcsFlags::DBGOPTIN.bits() != 0,
            key_generation: rights.generation,
        };
        let resumed = start.cssa != tcs.cssa;
        thread.set_cssa(start.cssa);
        let stepped = thread.opted_in && thread.is_stepping() && !resumed;
        Ok((thread, stepped.then(|| Fault::plain(vector::DB).into())))
    }
}

impl<P: Platform> Entry<'_, '_, P> {
    fn start(&self, leaf: u32, vectors: &mut VectorState) -> Result<Start, Fault> {
        let tcs = self.tcs;
        require((tcs.ossa | tcs.ofsbase | tcs.ogsbase) % PAGE_SIZE == 0, GP)?;
        let flags = TcsFlags::from_bits(tcs.flags).ok_or(GP)?;
        let notifies = flags.contains(TcsFlags::AEXNOTIFY);
        let as_signed = notifies == self.enclave.has(AttributeFlags::AEXNOTIFY);
        require(as_signed || flags.contains(TcsFlags::DBGOPTIN), GP)?;
        match leaf {
            enclu::EENTER => self.eenter(),
            _ => self.eresume(notifies, vectors),
        }
    }

    fn frame(&self, index: u32) -> Result<FramePages, Fault> {
        FramePages::find(
            self.machine.platform,
            self.enclave,
            self.view,
            self.tcs,
            index,
        )
    }

    fn eenter(&self) -> Result<Start, Fault> {
        let (platform, tcs, base) = (self.machine.platform, self.tcs, self.enclave.base);
        require(tcs.cssa < tcs.nssa, GP)?;
        let frame = self.frame(tcs.cssa)?;
        let mut context = *self.outside;
        context.registers.rax = tcs.cssa.into();
        context.registers.rcx = context.registers.rip.wrapping_add(ENCLU.len() as u64);
        context.registers.rip = base.wrapping_add(tcs.oentry);
        context.fs_base = base.wrapping_add(tcs.ofsbase);
        context.gs_base = base.wrapping_add(tcs.ogsbase);
        require(can_load(&context), GP)?;
        let ssa = frame.pin(platform)?;
        ssa.set_outside_stack(platform, &self.outside.registers);
        Ok(Start {
            context,
            ssa,
            cssa: tcs.cssa,
            rights: None,
        })
    }

    fn eresume(&self, notifies: bool, vectors: &mut VectorState) -> Result<Start, Fault> {
        let Machine { platform, monitor } = self.machine;
        let cssa = self.tcs.cssa.checked_sub(1).ok_or(GP)?;
        let frame = self.frame(cssa)?;
        let saved = frame.gpr(platform);
        if notifies && saved.aexnotify & 1 != 0 {
            return self.eenter();
        }
        let mut context = Context {
            registers: saved.registers,
            fs_base: saved.fsbase,
            gs_base: saved.gsbase,
            ..Context::default()
        };
        context.registers.rflags =
            saved.registers.rflags & rflags::USER | self.outside.registers.rflags & rflags::TF;
        require(can_load(&context), GP)?;
        let xfrm = self.enclave.identity.attributes.xfrm;
        let rights = frame.restore(platform, &monitor.processor, xfrm, vectors)?;
        Ok(Start {
            context,
            ssa: frame.pin(platform)?,
            cssa,
            rights,
        })
    }
}

/// Loading one that is not canonical would fault in the firmware.
fn can_load(context: &Context) -> bool {
    [context.registers.rip, context.fs_base, context.gs_base]
        .into_iter()
        .all(is_canonical)
}
