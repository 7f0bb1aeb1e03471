//! What migrations, backups and pagers share: the monitor's sessions, CRIU, and the journal.
//!
//! All of it is untrusted. It carries the monitors' messages and sealed pages, and cannot read an
//! enclave or make it run twice.

pub mod certificates;
pub mod criu;
pub mod driver;
pub mod holder;
pub mod journal;
pub mod key_service;
pub mod layout;
pub mod network;
pub mod readiness;
pub mod restoration;
pub mod tree;

pub use criu::Criu;
