//! How code in an SNP guest talks to the host. Every answer is the host's word, and only input.
//!
//! The firmware and the stub both link this crate, so it also holds the C functions that compiled
//! Rust expects of a C library.

#![no_std]
#![deny(missing_docs)]

pub mod console;
pub mod fw_cfg;
mod libc;
pub mod msr;
mod page;
mod shared;

pub use libc::opaque_copy;
pub use page::{Ghcb, HostRefused, Width};
pub use shared::SharedMemory;
