//! The firmware's decisions, apart from the instructions that carry them out.

#![cfg_attr(not(any(test, feature = "model")), no_std)]
#![deny(missing_docs)]
#![forbid(unsafe_code)]

pub mod cpuid;
pub mod fw_cfg;
pub mod guest;
pub mod launch;
pub mod layout;
pub mod machine;
pub mod memory_map;
pub mod parameters;
mod protocol;
mod pvalidate;
pub mod record;
pub mod slice;
mod vcpu;

#[cfg(any(test, feature = "model"))]
#[allow(missing_docs, reason = "it is no part of the firmware")]
pub mod tests;

pub use vcpu::Vcpu;
