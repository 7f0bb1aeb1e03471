//! Split migration: an enclave's cold pages rest, sealed, on stock Redis or Valkey servers.
//! docs/split.md gives the design.
//!
//! The source writes them there itself (`spill`), by their recent use (`placement`). On the main
//! host a process for each enclave (`pager`) then moves copies between the driver and the `store`.

mod doubts;
mod pager;
mod placement;
mod register;
mod spill;
mod store;
mod sub_hosts;
#[cfg(test)]
mod tests;

pub use pager::{supervise, work};
pub use register::{Counts, Gathered, Status, gather, list, restart};
pub use spill::Options;
pub use sub_hosts::{SubHosts, TlsFiles, urls_in};

pub(crate) use register::{Log, Order, restart_with, take_on};
pub(crate) use spill::Spill;
pub(crate) use store::Name;
