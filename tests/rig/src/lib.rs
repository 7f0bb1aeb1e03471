//! The rig that boots simulated machines for the tests, the demos and the benchmarks.
//!
//! Its functions panic where the rig itself fails, or where a caller asked for a success and got
//! none. Every process and machine has a time-out, and ends when its value is dropped.

pub mod guest;
mod machine;
mod output;
mod pair;
mod paths;
mod process;
mod runner;
mod suite;
mod transcript;
mod wait;

pub use machine::{GuestProcess, Launch, Machine};
pub use output::{Output, Status};
pub use pair::{Credentials, Pair, Side};
pub use paths::{built, folder, free_port, nestedsgx, quote, root, shared};
pub use process::{Process, Run};
pub use runner::main;
pub use rustix::process::Signal;
pub use suite::{Cases, Suite, skip};
pub use transcript::note;
pub use wait::{TIMEOUT, wait_until};
