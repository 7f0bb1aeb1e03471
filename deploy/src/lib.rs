//! What an operator needs outside the simulator: a launch on an SEV-SNP host, an installation from
//! `cargo install`, and a node without enclaves before it is drained.

#![forbid(unsafe_code)]

pub mod bundle;
pub mod evacuation;
pub mod firmware;
mod kernel;
pub mod launch;
