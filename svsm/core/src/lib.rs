//! The firmware's decisions, apart from the instructions that carry them out.

#![cfg_attr(not(test), no_std)]
#![deny(missing_docs)]
#![forbid(unsafe_code)]

pub mod cpuid;
pub mod guest;
pub mod launch;
pub mod layout;
pub mod machine;
pub mod memory_map;
mod protocol;
mod pvalidate;
pub mod record;
mod vcpu;

#[cfg(test)]
mod tests;

pub use vcpu::Vcpu;
