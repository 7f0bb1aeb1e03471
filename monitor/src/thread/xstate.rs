//! A thread's vector state on its ways between the guest, the processor and the SSA.

use crate::error::is_zero;
use crate::platform::XsaveArea;
use crate::processor::{Processor, xsave_size};
use core::ops::Range;
use nestedsgx_abi::protocol::vector;
use nestedsgx_abi::sgx::xfrm;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const FCW: usize = 0;
const FSW: usize = 2;
const MXCSR: usize = 24;
const X87_CONTROL: Range<usize> = 0..24;
const X87_REGISTERS: Range<usize> = 32..160;
const XMM_REGISTERS: Range<usize> = 160..416;
/// `XSAVE` does not write these. The first half is the processor's, the second is software's.
pub(super) const UNUSED: Range<usize> = 416..512;
pub(super) const XSTATE_BV: usize = 512;
const HEADER_REST: Range<usize> = 520..576;
/// The part of the header that `XRSTOR` wants zero in the standard format.
const HEADER_CHECKED: Range<usize> = 520..536;

pub(super) struct VectorState<'a> {
    pub area: &'a mut XsaveArea,
    processor: &'a Processor,
    /// The enclave's XFRM, less PKRU.
    mask: u64,
}

impl<'a> VectorState<'a> {
    pub const fn new(area: &'a mut XsaveArea, processor: &'a Processor, enclave_xfrm: u64) -> Self {
        Self {
            area,
            processor,
            mask: enclave_xfrm & !xfrm::PKRU,
        }
    }

    /// Nothing uses the rest of the area.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.area.0[..xsave_size(self.mask)]
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, at: usize) -> T {
        let mut value = T::new_zeroed();
        (value.as_mut_bytes()).copy_from_slice(&self.area.0[at..at + size_of::<T>()]);
        value
    }

    pub fn set<T: IntoBytes + Immutable>(&mut self, at: usize, value: T) {
        self.area.0[at..at + size_of::<T>()].copy_from_slice(value.as_bytes());
    }

    /// Whether `XRSTOR` would take the header with `xcr0` in force.
    pub fn has_valid_header(&self, xcr0: u64) -> bool {
        self.get::<u64>(XSTATE_BV) & !xcr0 == 0 && is_zero(&self.area.0[HEADER_CHECKED])
    }

    /// Makes the header one that `XRSTOR` takes. Returns whether it takes MXCSR too.
    #[inline(always)]
    pub fn make_restorable(&mut self) -> bool {
        self.set(XSTATE_BV, self.get::<u64>(XSTATE_BV) & self.mask);
        self.area.0[HEADER_REST].fill(0);
        self.get::<u32>(MXCSR) & !self.processor.mxcsr_mask() == 0
    }

    /// Clears whatever `XSAVE` may have left alone. It could hold registers that the enclave has
    /// since cleared, from the SSA frame that it was resumed from.
    #[inline(always)]
    pub fn drop_stale_bytes(&mut self) {
        self.area.0[UNUSED].fill(0);
        match self.mask & !self.get::<u64>(XSTATE_BV) {
            0 => {}
            initial => reset(self.area, self.processor, initial),
        }
    }

    /// The synthetic state that an AEX leaves (SDM, "Synthetic State on Asynchronous Enclave
    /// Exit"). After a floating-point exception it shows an invalid operation, so that the kernel
    /// finds a cause to report.
    pub fn synthesize(&mut self, exception: Option<u8>) {
        let (fcw, fsw, mxcsr): (u16, u16, u32) = match exception {
            Some(vector::MF) => (0x037e, 0x8081, 0x1fb0),
            Some(vector::XM) => (0x037f, 0, 0x1f01),
            _ => (0x037f, 0, 0x1fb0),
        };
        self.bytes().fill(0);
        self.set(FCW, fcw);
        self.set(FSW, fsw);
        self.set(MXCSR, mxcsr);
        self.set(XSTATE_BV, xfrm::LEGACY);
    }
}

/// Writes out the initial value of these components.
#[inline(never)]
fn reset(XsaveArea(area): &mut XsaveArea, processor: &Processor, initial: u64) {
    if initial & xfrm::X87 != 0 {
        area[X87_CONTROL].fill(0);
        area[X87_REGISTERS].fill(0);
        area[FCW..FSW].copy_from_slice(0x037f_u16.as_bytes());
    }
    if initial & xfrm::SSE != 0 {
        area[XMM_REGISTERS].fill(0);
    }
    for component in processor.components(initial) {
        area[component].fill(0);
    }
}
