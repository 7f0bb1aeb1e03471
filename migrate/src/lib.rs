//! The untrusted half of migration: it carries the monitors' messages and sealed pages, and moves
//! the processes with CRIU. Nothing here can read an enclave, or make it run twice.
//!
//! The [`source`] leads, and the [`destination`] answers. Every request may be repeated, and all
//! that a migration needs is in the monitor or its [`journal`], so either side can start again.

pub mod backup;
pub mod certificates;
mod criu;
pub mod destination;
mod driver;
mod handshake;
mod holder;
pub mod join;
pub mod journal;
pub mod key_service;
mod link;
mod message;
mod network;
pub mod source;
pub mod split;
mod tls;
mod tree;

pub use criu::Criu;
pub use tls::Credentials;
