//! The tests of the built product. Each module gives its suites, and the longest come first.

mod project;
mod rig;

use std::process::ExitCode;

fn main() -> ExitCode {
    let modules = [
        project::suites,
        rig::suites,
        //
    ];
    nestedsgx_rig::main(modules.into_iter().flat_map(|suites| suites()).collect())
}
