//! A key-value server moves from one machine to another, under load.

use crate::{ABOUT_TIMES, type_on};
use nestedsgx_rig::{Load, Machine, Pair, built, say};
use std::thread::sleep;
use std::time::Duration;

const PID: u32 = 20000;
/// How long the client writes before the move, and after it.
const WRITING: Duration = Duration::from_secs(2);

/// Moves the server of `examples/migrate`. Its client must lose no write.
pub fn migrate() {
    say("Booting two simulated machines, A and B, with different chips and one owner...");
    let pair = Pair::boot(Machine::launch().option("--epc", "32M"));
    let [a, b] = &pair.sides;
    say("Starting a key-value server in an enclave on A, and a client that writes to it...");
    a.start_key_value(PID, &built("examples/migrate/store.enclave"), "");
    let client = Load::start(&pair);
    sleep(WRITING);

    let to = b.agent_address();
    let command = format!("nestedsgx migrate {PID} --to {to} --close-tcp");
    type_on("A", a, &command);
    type_on("B", b, "nestedsgx list");
    assert!(b.has_process(PID) && !a.has_process(PID));
    sleep(WRITING);
    say(format!("\nThe client: {}\n{ABOUT_TIMES}", client.finish()));
}
