//! The structures that cross a boundary, each defined once.

#![no_std]
#![forbid(unsafe_code)]

pub mod protocol;
pub mod sgx;
pub mod snp;
pub mod snp_report;
pub mod snp_request;
pub mod svsm_attestation;
