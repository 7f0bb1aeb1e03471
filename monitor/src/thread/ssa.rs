//! The State Save Area: where an asynchronous exit puts a thread's registers.

use super::pkey::Rights;
use super::xstate::{UNUSED, VectorState, XSTATE_BV};
use crate::enclave::Enclave;
use crate::error::{Fault, require};
use crate::memory::access::{Access, Target};
use crate::memory::epcm::{Pin, Pinnable};
use crate::memory::view::View;
use crate::platform::{Platform, PrivateAddress};
use crate::processor::Processor;
use core::mem::offset_of;
use nestedsgx_abi::protocol::{Context, vector};
use nestedsgx_abi::sgx::{ExInfo, GprSgx, MISC_EXINFO, PAGE_SIZE, Registers, xfrm};
use zerocopy::IntoBytes;

const GPR_AT: u64 = PAGE_SIZE - size_of::<GprSgx>() as u64;
/// PKRU is live in an enclave whatever its XFRM, so it is always saved: after this word, in bytes
/// of the XSAVE area that belong to the processor. A runtime may have rewritten the whole area.
const RIGHTS_MARK: u64 = u64::from_le_bytes(*b"NSGXpkru");

/// A frame's first page, with the XSAVE area, and its last, with the general registers.
pub(super) struct FramePages {
    first: Pinnable,
    last: Pinnable,
}

impl FramePages {
    pub const fn address(enclave: &Enclave, ossa: u64, index: u32) -> u64 {
        (enclave.base.wrapping_add(ossa))
            .wrapping_add(enclave.ssa_frame_bytes.wrapping_mul(index as u64))
    }

    pub fn find<P: Platform>(
        platform: &P,
        enclave: &Enclave,
        view: View<P>,
        start: u64,
    ) -> Result<Self, Fault> {
        let page = |address| {
            let target = Target::mapped(platform, enclave, Some(view), address, Access::Write)?;
            target.permitted()?.resident()?;
            target.page.pinnable().ok_or(Fault::GP)
        };
        let first = page(start)?;
        let last = match enclave.ssa_frame_bytes - PAGE_SIZE {
            0 => first,
            more => page(start.wrapping_add(more))?,
        };
        Ok(Self { first, last })
    }

    #[inline(always)]
    pub fn gpr(&self, platform: &impl Platform) -> GprSgx {
        platform.value(self.last.frame.plus(GPR_AT))
    }

    #[inline(always)]
    pub fn set_outside_stack(&self, platform: &impl Platform, outside: &Registers) {
        let at = (self.last.frame).plus(GPR_AT + offset_of!(GprSgx, ursp) as u64);
        platform.write(at, [outside.rsp, outside.rbp].as_bytes());
    }

    /// Loads the vector state, and returns the thread's PKRU if the frame still has it. The
    /// checks are made on the copy, since another thread can write to the frame.
    pub fn restore(
        &self,
        platform: &impl Platform,
        processor: &Processor,
        xcr0: u64,
        state: &mut VectorState,
    ) -> Result<Option<Rights>, Fault> {
        platform.read(self.first.frame, state.bytes());
        require(state.has_valid_header(xcr0), Fault::GP)?;
        let has_pkru = state.get::<u64>(XSTATE_BV) & xfrm::PKRU != 0;
        require(state.make_restorable(), Fault::GP)?;

        let (mark, mut rights): (u64, Rights) =
            (state.get(UNUSED.start), state.get(UNUSED.start + 8));
        if let Some(component) = processor.components(xcr0 & xfrm::PKRU).next() {
            let at = self.first.frame.plus(component.start as u64);
            rights.pkru = if has_pkru { platform.value(at) } else { 0 };
        }
        Ok((mark == RIGHTS_MARK).then_some(rights))
    }

    /// Fails only if more than 15 threads share the frame.
    #[inline(always)]
    pub fn pin(&self, platform: &impl Platform) -> Result<SsaFrame, Fault> {
        let mut frame = SsaFrame {
            first: self.first.pin(platform).ok_or(Fault::GP)?,
            last: None,
        };
        if self.last.frame != self.first.frame {
            frame.last = self.last.pin(platform);
            if frame.last.is_none() {
                frame.release(platform);
                return Err(Fault::GP);
            }
        }
        Ok(frame)
    }
}

/// The frame that a running thread's next AEX will use.
pub(super) struct SsaFrame {
    first: Pin,
    /// If it is another page.
    last: Option<Pin>,
}

impl SsaFrame {
    #[inline(always)]
    fn last_frame(&self) -> PrivateAddress {
        self.last.as_ref().unwrap_or(&self.first).frame
    }

    #[inline(always)]
    fn gpr_field(&self, offset: usize) -> PrivateAddress {
        self.last_frame().plus(GPR_AT + offset as u64)
    }

    /// RSP and RBP as they now stand: the enclave may have moved them to protect an OCALL's
    /// arguments from a signal frame.
    pub fn outside_stack(&self, platform: &impl Platform) -> [u64; 2] {
        platform.value(self.gpr_field(offset_of!(GprSgx, ursp)))
    }

    pub fn save_registers(&self, platform: &impl Platform, context: &Context) {
        platform.write(self.gpr_field(0), context.registers.as_bytes());
        platform.store(self.gpr_field(offset_of!(GprSgx, fsbase)), context.fs_base);
        platform.store(self.gpr_field(offset_of!(GprSgx, gsbase)), context.gs_base);
    }

    pub fn save_vectors(
        &self,
        platform: &impl Platform,
        processor: &Processor,
        xcr0: u64,
        state: &mut VectorState,
        rights: Rights,
    ) {
        let xsave = self.first.frame;
        state.drop_stale_bytes();
        state.set(XSTATE_BV, state.get::<u64>(XSTATE_BV) | xcr0 & xfrm::PKRU);
        let bytes = state.bytes();
        platform.write(xsave, &bytes[..UNUSED.start]);
        platform.write(xsave.plus(UNUSED.end as u64), &bytes[UNUSED.end..]);
        platform.store(xsave.plus(UNUSED.start as u64), RIGHTS_MARK);
        platform.write(xsave.plus(UNUSED.start as u64 + 8), rights.as_bytes());
        if let Some(component) = processor.components(xcr0 & xfrm::PKRU).next() {
            platform.write(xsave.plus(component.start as u64), rights.pkru.as_bytes());
        }
    }

    /// Writes EXITINFO, and EXINFO where the enclave asked for it.
    pub fn save_cause(&self, platform: &impl Platform, miscselect: u32, fault: Option<Fault>) {
        const VALID: u32 = 1 << 31;
        const HARDWARE: u32 = VALID | 3 << 8;
        const SOFTWARE: u32 = VALID | 6 << 8;
        use vector::{AC, BP, BR, DB, DE, GP, MF, PF, UD, XM};
        let exitinfo = fault.map_or(0, |fault| match fault.vector {
            DE | DB | BR | UD | MF | AC | XM => HARDWARE | u32::from(fault.vector),
            BP => SOFTWARE | u32::from(BP),
            GP | PF if miscselect & MISC_EXINFO != 0 => {
                let exinfo = ExInfo {
                    maddr: fault.address,
                    errcd: fault.error_code,
                    reserved: 0,
                };
                let at = self.last_frame().plus(GPR_AT - size_of::<ExInfo>() as u64);
                platform.write(at, exinfo.as_bytes());
                HARDWARE | u32::from(fault.vector)
            }
            _ => 0,
        });
        platform.write(
            self.gpr_field(offset_of!(GprSgx, exitinfo)),
            exitinfo.as_bytes(),
        );
    }

    #[inline(always)]
    pub fn release(self, platform: &impl Platform) {
        self.first.release(platform);
        if let Some(last) = self.last {
            last.release(platform);
        }
    }
}
