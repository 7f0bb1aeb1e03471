//! Both ends of a migration, and of a join to a fleet.
//!
//! The [`source`] leads, and the [`destination`] answers. Every request may be repeated, and all
//! that a migration needs is in the monitor or its journal, so either side can start again.

#![forbid(unsafe_code)]

pub mod destination;
#[cfg(test)]
mod fault_tests;
mod handshake;
pub mod join;
mod link;
mod message;
pub mod source;
#[cfg(test)]
mod test_credentials;
