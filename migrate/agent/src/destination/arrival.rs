//! The answers to one connection's requests.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use nestedsgx_abi::protocol::migration::state;
use nestedsgx_fleet::Join;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use super::Agent;
use crate::message::{Request, Started};
use nestedsgx_migrate_core::criu::{PROCESSOR, Run};
use nestedsgx_migrate_core::driver::{Batch, Demands, Enclave, Session, Step};
use nestedsgx_migrate_core::journal::{Journal, Role};
use nestedsgx_migrate_core::network::Network;
use nestedsgx_migrate_core::restoration::Restoration;
use nestedsgx_migrate_core::{Criu, certificates, key_service, readiness};

const DEMAND_WAIT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};

pub struct Arrival<'a> {
    agent: &'a Agent,
    journal: Journal,
    peer: SocketAddr,
    enclaves: Vec<Enclave>,
    batch: Option<Batch>,
    /// The session of a machine that is joining the fleet.
    joining: Option<Session>,
}

impl<'a> Arrival<'a> {
    pub fn new(agent: &'a Agent, journal: Journal, peer: SocketAddr) -> Self {
        Self {
            agent,
            journal,
            peer,
            enclaves: Vec::new(),
            batch: None,
            joining: None,
        }
    }

    pub fn answer(&mut self, request: Request, body: &[u8]) -> Result<(Value, Vec<u8>)> {
        let step = |step| self.session()?.step(step, body).map(drop);
        match request {
            Request::Open => return Ok((Value::Null, self.open(body)?)),
            Request::Join => return Ok((Value::Null, self.open_join(body)?)),
            Request::Verify => step(Step::Verify)?,
            Request::AskShare => {
                let certificates = self.agent.options.certificates.as_deref();
                let request = key_service::share_request(&self.session()?, certificates)?;
                return Ok((json!(request), Vec::new()));
            }
            Request::Unlock(grant) => key_service::unlock(&self.session()?, &grant)?,
            Request::Adopt => drop(self.journal.session()?.adopt(body)?),
            Request::TakeRoots { only_check } => {
                let session = self.journal.session()?;
                if session.take_roots(&self.agent.fleet, body, Join::IfUnused, only_check)?
                    && !only_check
                {
                    self.log("took in the source's sealing roots");
                }
            }
            Request::GiveRoots => {
                let roots = self
                    .joining
                    .take()
                    .context("no machine is joining")?
                    .give_roots()?;
                self.log(&format!("gave the fleet's sealing roots to {}", self.peer));
                return Ok((Value::Null, roots));
            }
            Request::Spill(order) => {
                let _lock = self.journal.lock(true)?;
                let enclaves = self.journal.session()?.members()?;
                let room = nestedsgx_pager::start_pagers(self.journal.id, &enclaves, &order)?;
                return Ok((json!(room), Vec::new()));
            }
            Request::Check(needs) => {
                let _lock = self.journal.lock(true)?;
                fs::write(self.journal.folder.join(PROCESSOR), body)?;
                Criu::processor("check", &self.journal.folder)?;
                readiness::check(&needs)?;
            }
            Request::Pages { enclave, load } => self.store_pages(enclave, body, load)?,
            Request::Prepare => step(Step::Prepare)?,
            Request::Learn { enclave } => {
                return Ok((json!(self.enclave(enclave)?.learn(body)?), Vec::new()));
            }
            Request::Images(pieces) => self.store_images(&pieces, body)?,
            Request::Restore(network) => {
                let token = self.restore(&network)?;
                return Ok((json!(token.is_some()), token.unwrap_or_default()));
            }
            Request::Start => return Ok((json!(self.start(body)?), Vec::new())),
            Request::Demands { again } => return Ok((json!(self.demands(again)?), Vec::new())),
            // The first answer to these may have been lost.
            Request::Finish | Request::Cancel if !self.journal.has("record") => {}
            Request::Finish => self.finish()?,
            Request::Cancel => self.cancel()?,
        }
        Ok((Value::Null, Vec::new()))
    }

    fn log(&self, event: &str) {
        log::info!("migration {}: {event}", self.journal.id);
    }

    fn session(&self) -> Result<Session> {
        match &self.joining {
            Some(Session(file)) => Ok(Session(file.try_clone()?)),
            None => self.journal.session(),
        }
    }

    fn enclave(&mut self, index: usize) -> Result<&Enclave> {
        if index >= self.enclaves.len() {
            self.enclaves = self.journal.session()?.members()?;
        }
        self.enclaves.get(index).context("there is no such enclave")
    }

    fn open(&self, hello: &[u8]) -> Result<Vec<u8>> {
        if !self.journal.has("record") {
            self.journal
                .begin(Role::Destination, &self.peer.ip().to_string())?;
            self.agent.counters.begun.inc();
            self.log(&format!("begun by {}", self.peer));
        }
        let record = self.journal.record()?;
        ensure!(record.role == Role::Destination, "it is the source itself");
        self.attest(record.hello, hello)
    }

    fn open_join(&mut self, hello: &[u8]) -> Result<Vec<u8>> {
        let (session, ours) = Session::open(Role::Source)?;
        self.joining = Some(session);
        self.attest(ours, hello)
    }

    /// Our hello, with our evidence for the session with the peer that sent `theirs`.
    fn attest(&self, ours: Vec<u8>, theirs: &[u8]) -> Result<Vec<u8>> {
        let report = self.session()?.step(Step::Attest, theirs)?;
        let table = certificates::table(&report, self.agent.options.certificates.as_deref())?;
        Ok([ours, report, table].concat())
    }

    fn store_pages(&mut self, index: usize, body: &[u8], load: Option<Range<u64>>) -> Result<()> {
        self.enclave(index)?;
        let batch = self.batch.get_or_insert_default();
        batch.unpack(body)?;
        self.agent.counters.pages.inc_by(batch.count() as u64);
        self.enclaves[index].import(batch)?;
        if let Some(range) = load {
            // What is not loaded now is loaded when a thread touches it.
            let _ = self.enclaves[index].prefetch(range);
        }
        Ok(())
    }

    fn store_images(&self, pieces: &[(String, u64, usize)], mut body: &[u8]) -> Result<()> {
        let _lock = self.journal.lock(true)?;
        let folder = Run(&self.journal).images()?;
        for (name, offset, length) in pieces {
            ensure!(!name.contains('/'), "{name:?} is not the name of an image");
            let (piece, rest) = body
                .split_at_checked(*length)
                .context("an image is cut short")?;
            let mut options = File::options();
            let file = options.write(true).create(true).truncate(false);
            file.open(folder.join(name))
                .and_then(|file| file.write_all_at(piece, *offset))
                .with_context(|| format!("cannot store an image in {}", folder.display()))?;
            body = rest;
        }
        Ok(())
    }

    fn restore(&self, network: &Network) -> Result<Option<Vec<u8>>> {
        let _lock = self.journal.lock(true)?;
        let session = self.journal.session()?;
        ensure!(
            session.state()? == state::FROZEN,
            "the source is not paused"
        );
        if !self.journal.has("ties") {
            self.journal.note("ties", network)?;
        }
        if !Restoration(&self.journal).hold(&self.agent.criu)? {
            return Ok(None);
        }
        self.journal.note("ready", &())?;
        session.step(Step::Ready, &[]).map(Some)
    }

    fn start(&self, token: &[u8]) -> Result<Started> {
        let _lock = self.journal.lock(true)?;
        let (run, restoration) = (Run(&self.journal), Restoration(&self.journal));
        ensure!(self.journal.has("ready"), "the processes are not restored");
        if restoration.restore_again_if_killed(&self.agent.criu)? {
            self.agent.counters.repeated_restores.inc();
            self.log("the restored processes were killed, and are restored again");
        }
        self.journal.session()?.step(Step::Start, token)?;
        restoration.release()?;
        if let Err(error) = restoration.network()?.announce() {
            log::warn!("migration {}: {error:#}", self.journal.id);
        }
        let times = run.time_of("criu.lock").zip(run.time_of("held"));
        let took = times.and_then(|(began, held)| held.duration_since(began).ok());
        Ok(Started {
            pid: run.restored_pid()?,
            restore_ms: took.unwrap_or_default().as_millis() as u64,
        })
    }

    fn demands(&mut self, again: bool) -> Result<Vec<Demands>> {
        self.enclave(0)?;
        if !again {
            let wanted = |enclave| PollFd::new(enclave, PollFlags::PRI);
            let mut files: Vec<_> = self
                .enclaves
                .iter()
                .map(|enclave| wanted(&enclave.0))
                .collect();
            rustix::io::retry_on_intr(|| poll(&mut files, Some(&DEMAND_WAIT)))?;
        }
        self.enclaves
            .iter()
            .map(|enclave| enclave.demands(again))
            .collect()
    }

    fn finish(&mut self) -> Result<()> {
        let _lock = self.journal.lock(true)?;
        let arrived = self.demands(true)?.iter().all(|enclave| enclave.arrived);
        ensure!(arrived, "pages are still missing");
        self.enclaves.clear();
        self.agent.counters.arrived.inc();
        self.log(&format!(
            "arrived as process {}",
            Run(&self.journal).restored_pid()?
        ));
        self.journal.end()
    }

    fn cancel(&mut self) -> Result<()> {
        // A machine that was asked to move a process to itself has one journal.
        if self.journal.record()?.role == Role::Source {
            return Ok(());
        }
        let _lock = self.journal.lock(true)?;
        let state = self.journal.session().and_then(|session| session.state());
        ensure!(
            !matches!(state, Ok(state::COMMITTED)),
            "the enclaves already run here"
        );
        self.enclaves.clear();
        self.log("cancelled");
        self.agent.counters.cancelled.inc();
        Restoration(&self.journal).discard()
    }
}
