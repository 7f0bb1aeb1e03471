//! The monitor's leaves against the SDM, through the calls that a guest makes.

mod rig;

mod access;
mod build;
mod debug;
mod entry;
mod exits;
mod hostile;
mod key_leaves;
mod paging;
mod protection_keys;
mod resources;
mod sgx2;
