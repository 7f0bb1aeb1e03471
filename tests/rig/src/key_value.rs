//! The key-value server of `examples/migrate` on a [`Pair`], and its client.

use crate::{Pair, Process, Run, Side, built, quote};
use std::path::Path;
use std::process::Command;

impl Side {
    /// Starts the key-value server with a signed `store.c`, and waits until it answers. It takes
    /// `SET KEY VALUE`, `GET KEY`, `KEY` and `OLD KEY` from [`Self::ask`].
    #[track_caller]
    pub fn start_key_value(&self, pid: u32, enclave: &Path, options: &str) {
        let (server, enclave) = (quote(built("examples/migrate/server.app")), quote(enclave));
        self.start_server(pid, &format!("{server} {enclave} 7000 {options}"), "GET 1");
    }
}

/// A client that keeps writing to the key-value server, on whichever side it runs.
pub struct Load(Process);

impl Load {
    #[track_caller]
    pub fn start(pair: &Pair) -> Self {
        let ports = pair.sides.iter().map(|side| side.port.to_string());
        let mut client = Command::new(built("examples/migrate/client"));
        Self(client.args(ports).start())
    }

    /// Reads every key back, requires that no acknowledged write was lost, and gives a summary.
    #[track_caller]
    pub fn finish(self) -> String {
        self.0.wait().ok()
    }
}
