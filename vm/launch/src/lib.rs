//! A launch on an SEV-SNP host, and the keys and bundles that an owner makes for it.

#![forbid(unsafe_code)]

mod authority;
pub mod bundle;
pub mod firmware;
mod kernel;
pub mod launch;
pub mod machine;
pub mod owner;
