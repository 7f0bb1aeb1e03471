//! The structures that cross a boundary, each defined once.

#![no_std]
#![deny(missing_docs)]
#![forbid(unsafe_code)]

pub mod protocol;
pub mod sgx;
pub mod snp;
pub mod snp_report;
pub mod snp_request;
pub mod svsm_attestation;
