//! `demos NAME` runs one demo, once `make example-NAME` has built its programs.

use nestedsgx_demos::{hsm, migrate, pkey, provision, secret, split};
use std::process::ExitCode;

fn main() -> ExitCode {
    nestedsgx_rig::clean_up_on_interrupt();
    match std::env::args().nth(1).as_deref() {
        Some("secret") => secret(),
        Some("pkey") => pkey(),
        Some("provision") => provision(),
        Some("migrate") => migrate(),
        Some("split") => split(512),
        Some("hsm") => hsm(),
        _ => {
            eprintln!("usage: demos secret|pkey|provision|migrate|split|hsm");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
