//! What an owner computes and signs ahead of a launch: measurements, policies and ID blocks.

#![forbid(unsafe_code)]

pub mod enclave;
pub mod firmware;
pub mod id_block;
pub mod key;
pub mod measure;
pub mod output;
pub mod policy;
