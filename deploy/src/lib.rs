//! What an operator needs beside the simulator: a fleet's keys and bundles, a launch on an SEV-SNP
//! host, an installation from `cargo install`, and a node without enclaves before it is drained.

#![forbid(unsafe_code)]

mod authority;
pub mod bundle;
pub mod cargo_install;
pub mod evacuation;
pub mod firmware;
mod kernel;
pub mod launch;
pub mod machine;
pub mod owner;
