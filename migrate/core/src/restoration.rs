//! The restored processes, from CRIU's start until they run.
//!
//! Their images stay good for as long as nothing has entered an enclave. So processes that are
//! killed before that can be restored again, also after the source has given up its own.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::Criu;
use crate::criu::Run;
use crate::journal::Journal;
use crate::network::Network;
use crate::tree::Process;

/// How long we wait for init to reap killed processes, whose IDs a new restore needs.
const REAPING: Duration = Duration::from_secs(10);

pub struct Restoration<'a>(pub &'a Journal);

impl Restoration<'_> {
    pub fn network(&self) -> Result<Network> {
        Ok(self.0.recall("ties")?.unwrap_or(Network::closing()))
    }

    /// Those that lived when the restore was done.
    fn processes(&self) -> Result<Vec<Process>> {
        Ok(self.0.recall("tree")?.unwrap_or_default())
    }

    fn is_whole(&self) -> Result<bool> {
        let processes = self.processes()?;
        Ok(!processes.is_empty() && processes.into_iter().all(Process::is_alive))
    }

    /// Begins the restore if it has not begun, and waits a moment for CRIU to hold the processes.
    pub fn hold(&self, criu: &Criu) -> Result<bool> {
        let run = Run(self.0);
        if !run.has_begun() {
            let network = self.network()?;
            network.claim()?;
            run.restore(criu, &self.0.session()?.members()?, network.tcp)?;
        }
        if !run.is_held()? {
            return Ok(false);
        }
        if !self.0.has("tree") {
            let root = Process::find(run.restored_pid()?)?;
            // A zombie among the others may have been one on the source.
            let mut tree = root.tree();
            tree.retain(|&process| process == root || process.is_alive());
            self.0.note("tree", &tree)?;
        }
        ensure!(self.is_whole()?, "the restored processes were killed");
        Ok(true)
    }

    /// Kills whatever was restored.
    pub fn kill(&self) -> Result<()> {
        let run = Run(self.0);
        while let Ok(false) = run.is_held() {}
        let mut processes = self.processes()?;
        if run.is_held().is_ok() {
            processes.extend(Process::find(run.restored_pid()?));
        }
        Process::kill_all(&processes);
        run.release(false);
        let began = Instant::now();
        while processes.iter().any(|one| one.open().is_ok()) && began.elapsed() < REAPING {
            sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Restores the processes again if one was killed before they ran. Tells if it had to.
    pub fn restore_again_if_killed(&self, criu: &Criu) -> Result<bool> {
        if self.0.has("running") || self.is_whole()? {
            return Ok(false);
        }
        for enclave in self.0.session()?.members()? {
            ensure!(
                !enclave.info()?.was_entered(),
                "the processes were killed as they began to run, and their images are out of \
                 date: drop the migration with `--cancel {} --force` on both machines",
                self.0.id
            );
        }
        self.kill()?;
        self.network()?.destroy_connections()?;
        self.0.forget("tree")?;
        Run(self.0).reset()?;
        const FAILED: &str = "the restored processes were killed, and cannot be restored again \
             for now; their images and enclaves are kept";
        while !self.hold(criu).context(FAILED)? {}
        Ok(true)
    }

    /// Lets the processes run.
    pub fn release(&self) -> Result<()> {
        self.network()?.open()?;
        Run(self.0).release(true);
        // The gate notes it, unless CRIU has failed or was killed.
        if !self.0.has("running") {
            ensure!(
                self.is_whole()?,
                "the restored processes were killed as they were let go"
            );
            self.0.note("running", &())?;
        }
        Ok(())
    }

    /// Kills whatever was restored, gives up its addresses, and ends the session.
    pub fn discard(&self) -> Result<()> {
        self.kill()?;
        let network = self.network()?;
        let destroyed = network.destroy_connections();
        let withdrawn = network.withdraw(None);
        self.0.end().and(destroyed).and(withdrawn)
    }
}
