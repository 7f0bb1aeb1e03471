//! The CPUID page (SEV-SNP firmware ABI, "CPUID Reporting").

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most entries in a CPUID page.
pub const MAX_FUNCTIONS: usize = 64;

/// One entry of a CPUID page.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct CpuidFunction {
    /// The CPUID leaf.
    pub eax_in: u32,
    /// The sub-leaf.
    pub ecx_in: u32,
    /// The XCR0 for which the output holds.
    pub xcr0_in: u64,
    /// The XSS for which the output holds.
    pub xss_in: u64,
    /// The output in EAX, EBX, ECX and EDX.
    pub output: [u32; 4],
    /// Reserved.
    pub reserved: u64,
}

/// The CPUID table that the AMD-SP validates at launch.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CpuidPage {
    /// The number of entries in use.
    pub count: u32,
    /// Reserved.
    pub reserved: [u32; 3],
    /// The entries.
    pub functions: [CpuidFunction; MAX_FUNCTIONS],
    /// The rest of the page.
    pub padding: [u8; 1008],
}

const _: () = assert!(size_of::<CpuidFunction>() == 48 && size_of::<CpuidPage>() == 4096);
