//! The rules of an SEV-SNP machine and of its host, free of any hardware access.
//!
//! Sources: the AMD64 Architecture Programmer's Manual (APM), the SEV-SNP firmware ABI (56860),
//! the GHCB specification (56421) and the IGVM format.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod apic;
pub mod attacks;
pub mod counters;
pub mod cpuid;
pub mod fields;
pub mod ghcb;
pub mod igvm;
pub mod instruction;
pub mod layout;
pub mod measurement;
pub mod options;
pub mod paging;
pub mod rmp;
pub mod vmsa;
pub mod xrstor;

pub const PAGE: u64 = 0x1000;
pub const LARGE_PAGE: u64 = 0x20_0000;
pub const VMPLS: usize = 4;

/// TCG's nested tables cannot tell addresses apart above bit 47, so the C-bit is not at 51.
pub const C_BIT_POSITION: u32 = 47;
pub const C_BIT: u64 = 1 << C_BIT_POSITION;

pub type Page = [u8; PAGE as usize];
