//! The CPUID page (SEV-SNP firmware ABI, "CPUID Reporting").

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const MAX_FUNCTIONS: usize = 64;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct CpuidFunction {
    pub eax_in: u32,
    pub ecx_in: u32,
    pub xcr0_in: u64,
    pub xss_in: u64,
    /// EAX, EBX, ECX and EDX.
    pub output: [u32; 4],
    pub reserved: u64,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CpuidPage {
    pub count: u32,
    pub reserved: [u32; 3],
    pub functions: [CpuidFunction; MAX_FUNCTIONS],
    pub padding: [u8; 1008],
}

const _: () = assert!(size_of::<CpuidFunction>() == 48 && size_of::<CpuidPage>() == 4096);
