//! What a program needs of the machine that restores it, and checking that.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::clocks::Clocks;
use crate::driver::PAGE;
use crate::files::{Digests, FileState};
use crate::journal::Journal;
use crate::memory::{self, WORKING_MEMORY};
use crate::network::Network;
use crate::timers::Timer;
use crate::unix_sockets::UnixSockets;

/// What must be there on the destination. Backups store it, so its JSON must stay readable.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Needs {
    /// Process and thread IDs.
    pub ids: Vec<i32>,
    pub files: Vec<FileState>,
    /// The enclaves' pages that are yet to come.
    pub pages: u64,
    /// The bytes of the processes' own memory.
    pub memory: u64,
    /// The bytes that the agent needs for its connections.
    pub buffers: u64,
    #[serde(rename = "ties")]
    pub network: Network,
    pub unix_sockets: UnixSockets,
    pub clocks: Clocks,
    /// They are known only once the program is paused.
    pub timers: Vec<Timer>,
}

impl Needs {
    /// Fails if an ID is taken, or the clocks would go back.
    pub fn check_processes(&self) -> Result<()> {
        for id in &self.ids {
            ensure!(
                !Path::new(&format!("/proc/{id}")).exists(),
                "the process or thread ID {id} is taken: start the program in a PID namespace of its own"
            );
        }
        self.clocks.check()
    }

    fn check_and_reserve(
        &self,
        journal: &Journal,
        digests: &mut Digests,
        copies: u64,
    ) -> Result<()> {
        self.check_processes()?;
        (self.files.iter()).try_for_each(|file| file.check(digests))?;
        self.unix_sockets.check()?;
        // The enclaves' pages wait in ordinary memory until they are loaded.
        let parts = [
            self.pages.saturating_mul(PAGE),
            self.memory.saturating_mul(copies),
            self.buffers,
        ];
        let bytes = parts.into_iter().fold(WORKING_MEMORY, u64::saturating_add);
        memory::reserve(journal, bytes, "restoring the program")
    }

    /// Checks this machine before any image has come. It reserves the processes' memory twice,
    /// because their images are kept until they run.
    pub fn check_before_images(&self, journal: &Journal, digests: &mut Digests) -> Result<()> {
        self.check_and_reserve(journal, digests, 2)?;
        self.network.check_destination()
    }

    /// Checks again what may have changed while the images came.
    pub fn check_before_restore(&self, journal: &Journal, digests: &mut Digests) -> Result<()> {
        self.check_and_reserve(journal, digests, 1)
    }
}
