//! The VM save area of an SEV-ES guest (AMD's APM volume 2, appendix B).

use core::mem::offset_of;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub const EFER_SVME: u64 = 1 << 12;

/// `SEV_FEATURES`. The `SEV_STATUS` MSR has the same bits, two places higher.
pub mod feature {
    pub const STATUS_MSR: u32 = 0xc001_0131;
    pub const SNP: u64 = 1 << 0;
    pub const RESTRICTED_INJECTION: u64 = 1 << 3;
    pub const DEBUG_SWAP: u64 = 1 << 5;
    pub const PREVENT_HOST_IBS: u64 = 1 << 6;
    pub const BTB_ISOLATION: u64 = 1 << 7;
    pub const SMT_PROTECTION: u64 = 1 << 15;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Segment {
    pub selector: u16,
    pub attributes: u16,
    pub limit: u32,
    pub base: u64,
}

impl Segment {
    const fn flat(selector: u16, attributes: u16) -> Self {
        Self {
            selector,
            attributes,
            limit: u32::MAX,
            base: 0,
        }
    }
}

/// Only the fields that the firmware uses have names.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Vmsa {
    pub es: Segment,
    pub cs: Segment,
    pub ss: Segment,
    pub ds: Segment,
    pub fs: Segment,
    pub gs: Segment,
    pub gdtr: Segment,
    pub ldtr: Segment,
    pub idtr: Segment,
    pub tr: Segment,
    at_0a0: [u8; 0x2a],
    pub vmpl: u8,
    at_0cb: [u8; 5],
    pub efer: u64,
    at_0d8: [u8; 0x70],
    pub cr4: u64,
    pub cr3: u64,
    pub cr0: u64,
    pub dr7: u64,
    pub dr6: u64,
    pub rflags: u64,
    pub rip: u64,
    at_180: [u8; 0x58],
    pub rsp: u64,
    at_1e0: [u8; 0x18],
    pub rax: u64,
    at_200: [u8; 0x68],
    pub g_pat: u64,
    at_270: [u8; 0x98],
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    at_320: [u8; 0x20],
    pub r8: u64,
    pub r9: u64,
    at_350: [u8; 0x60],
    pub sev_features: u64,
    at_3b8: u64,
    pub guest_exit_code: u64,
    at_3c8: u64,
    /// With `pcpu_id`, how `VMRUN` tells whether the TLB still belongs to this VMSA.
    pub tlb_id: u64,
    pub pcpu_id: u64,
    at_3e0: u64,
    pub xcr0: u64,
    at_3f0: [u8; 0x18],
    pub mxcsr: u32,
    pub x87_ftw: u16,
    pub x87_fsw: u16,
    pub x87_fcw: u16,
    at_412: [u8; 0xbee],
}

impl Vmsa {
    /// Flat 32-bit protected mode with no descriptor tables. It sets no field that a host would
    /// have to treat specially in the VMSA of a launch.
    pub fn protected_mode(vmpl: u8, sev_features: u64, rip: u64) -> Self {
        let mut vmsa = Self::new_zeroed();
        let data = Segment::flat(0x10, 0xc93);
        vmsa.cs = Segment::flat(0x08, 0xc9b);
        [vmsa.ds, vmsa.es, vmsa.fs, vmsa.gs, vmsa.ss] = [data; 5];
        vmsa.vmpl = vmpl;
        vmsa.efer = EFER_SVME;
        vmsa.cr0 = 0x31;
        vmsa.cr4 = 0x60;
        vmsa.rflags = 2;
        vmsa.rip = rip;
        vmsa.g_pat = 0x0007_0406_0007_0406;
        vmsa.sev_features = sev_features;
        vmsa.xcr0 = 1;
        vmsa
    }

    /// Adds the debug and floating-point state of a processor after reset.
    pub fn with_reset_state(mut self) -> Self {
        self.dr6 = 0xffff_0ff0;
        self.dr7 = 0x400;
        self.mxcsr = 0x1f80;
        self.x87_ftw = 0x5555;
        self.x87_fcw = 0x40;
        self
    }
}

const _: () = {
    assert!(offset_of!(Vmsa, vmpl) == 0xca && offset_of!(Vmsa, efer) == 0xd0);
    assert!(offset_of!(Vmsa, cr4) == 0x148 && offset_of!(Vmsa, rip) == 0x178);
    assert!(offset_of!(Vmsa, rsp) == 0x1d8 && offset_of!(Vmsa, rax) == 0x1f8);
    assert!(offset_of!(Vmsa, g_pat) == 0x268 && offset_of!(Vmsa, rcx) == 0x308);
    assert!(offset_of!(Vmsa, r8) == 0x340 && offset_of!(Vmsa, sev_features) == 0x3b0);
    assert!(offset_of!(Vmsa, guest_exit_code) == 0x3c0 && offset_of!(Vmsa, xcr0) == 0x3e8);
    assert!(offset_of!(Vmsa, tlb_id) == 0x3d0 && offset_of!(Vmsa, pcpu_id) == 0x3d8);
    assert!(offset_of!(Vmsa, mxcsr) == 0x408 && size_of::<Vmsa>() == 4096);
};
