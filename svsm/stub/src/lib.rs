//! The formats that the stub reads and writes to start Linux.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod acpi;
pub mod efi;
pub mod linux;
