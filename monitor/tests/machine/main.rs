//! The monitor's leaves against the SDM, through the calls that a guest makes.

// For `rig::chip`, which is also part of the library's own tests.
use nestedsgx_monitor::keys;

mod rig;

mod access;
mod arguments;
mod build;
mod debug;
mod entry;
mod epcm_model;
mod exits;
mod fleets;
mod hostile;
mod key_leaves;
mod migration;
mod paging;
mod protection_keys;
mod resources;
mod secrets;
mod sgx2;
mod split;
