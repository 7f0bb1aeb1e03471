//! A protection key stops an over-read inside an enclave.

use crate::shown;
use nestedsgx_rig::{Machine, built};

/// Runs `examples/pkey`, which fails unless the password leaks without the key and not with it.
pub fn pkey() {
    let files = ["host.app", "compartments.enclave"];
    let program = files.map(|it| built(&format!("examples/pkey/{it}")));
    shown(Machine::launch().run(program)).ok();
}
