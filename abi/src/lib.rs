//! The structures that cross a boundary, each defined once.

#![no_std]
#![forbid(unsafe_code)]

pub mod snp_report;
pub mod protocol;
pub mod sgx;
