//! The demos. Each says what it does as it goes, and panics if its result is wrong.

mod hsm;
mod migrate;
mod pkey;
mod provision;
mod secret;
mod split;

pub use hsm::hsm;
pub use migrate::migrate;
pub use pkey::pkey;
pub use provision::{hmac, provision};
pub use secret::secret;
pub use split::split;

use nestedsgx_rig::{Machine, Output, say};
use std::time::Duration;

/// How long a demo's machines may run. A slow host needs much of it for `split`.
const LIFETIME: Duration = Duration::from_secs(7200);
const ABOUT_TIMES: &str = "(These times are the simulator's, and say nothing about hardware.)";

/// Shows what a command printed: first its progress and errors, and then its result.
fn shown(output: Output) -> Output {
    output.stderr.lines().for_each(say);
    output.stdout.lines().for_each(say);
    output
}

/// Shows a command as root would type it on the machine `name`, and runs it. It must succeed.
#[track_caller]
fn type_on(name: &str, machine: &Machine, command: &str) -> String {
    say(format!("\n{name}# {command}"));
    shown(machine.spawn(command).wait_for(LIFETIME)).ok()
}
