//! The SGX machine. It reaches hardware only through [`Platform`].

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

#[allow(dead_code)]
mod error;
pub mod keys;
#[allow(dead_code)]
pub mod platform;

pub use error::Refusal;
pub use platform::{Arguments, Platform};
