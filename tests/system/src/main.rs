//! The tests of the built product. Each module gives its suites, and the longest come first.

mod compat;
mod demos;
mod packaging;
mod project;
mod rig;
mod soak;

use std::process::ExitCode;

fn main() -> ExitCode {
    let modules = [
        packaging::suites,
        compat::suites,
        soak::suites,
        demos::suites,
        project::suites,
        rig::suites,
        //
    ];
    nestedsgx_rig::main(modules.into_iter().flat_map(|suites| suites()).collect())
}
