//! The agent, which takes in migrations. It keeps nothing that it could not find again.

mod arrival;
mod door;
pub(crate) mod keyring;
mod metrics;
pub(crate) mod readiness;
pub(crate) mod restoration;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::driver::Device;
use crate::journal::{self, Id, Journal, Role};
use crate::link::{self, Broken};
use crate::{Credentials, Criu, certificates, split};
use arrival::Arrival;
use door::{Door, Stream};
use keyring::Keyring;
use metrics::Counters;
use restoration::Restoration;

/// What an agent can be told beside the arguments of [`Agent::new`]. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// The chip's certificates, as [`certificates::table`] takes them.
    pub certificates: Option<PathBuf>,
    /// Where to serve Prometheus metrics, to anyone.
    pub metrics: Option<SocketAddr>,
}

pub struct Agent {
    door: Door,
    criu: Criu,
    keyring: Keyring,
    log: fn(&str),
    options: Options,
    counters: Counters,
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

impl Agent {
    pub fn new(credentials: &Credentials, criu: Criu, state: &Path, log: fn(&str)) -> Result<Self> {
        Self::with_options(credentials, criu, state, log, Options::default())
    }

    pub fn with_options(
        credentials: &Credentials,
        criu: Criu,
        state: &Path,
        log: fn(&str),
        options: Options,
    ) -> Result<Self> {
        let config = credentials.server()?;
        certificates::supplied(options.certificates.as_deref())?;
        Device::open()?;
        let keyring = Keyring::load(state)?;
        Criu::probe()?;
        if let Err(error) = split::restart_with(split::Log::Ours) {
            log(&format!("cannot start a pager again: {error:#}"));
        }
        let sources = journal::unfinished()?
            .into_iter()
            .filter(|migration| migration.role == Role::Destination)
            .flat_map(|migration| migration.peer.parse());
        Ok(Self {
            door: Door::new(config, sources.collect()),
            criu,
            keyring,
            log,
            options,
            counters: Counters::default(),
        })
    }

    pub fn serve(self, address: SocketAddr) -> Result<std::convert::Infallible> {
        let listener = listen(address)?;
        let scrapers = self.options.metrics.map(listen).transpose()?;
        if let Some(scrapers) = &scrapers {
            let address = scrapers.local_addr()?;
            (self.log)(&format!("metrics at http://{address}/metrics"));
        }
        (self.log)(&format!("listening on {}", listener.local_addr()?));
        let render = || metrics::render(&self.counters, &self.door);
        thread::scope(|scope| {
            if let Some(scrapers) = &scrapers {
                scope.spawn(move || metrics::serve(scrapers, render));
            }
            let converse = |stream, migration, peer| self.converse(stream, migration, peer);
            self.door.serve(&listener, self.log, converse)
        })
    }

    fn converse(&self, mut stream: Stream, migration: Id, peer: SocketAddr) -> Result<()> {
        let mut arrival = Arrival::new(self, Journal::at(migration), peer);
        loop {
            let (request, body): (Value, _) = match link::receive(&mut stream) {
                Err(error) if error.is::<Broken>() => return Ok(()),
                received => received?,
            };
            self.counters.bytes.add(body.len());
            let outcome = serde_json::from_value(request)
                .context("its agent does not know the request: upgrade nestedsgx there")
                .and_then(|request| arrival.answer(request, &body));
            let (answer, body) = match outcome {
                Ok((answer, body)) => (Ok(answer), body),
                Err(error) => {
                    self.counters.refusals.add(1);
                    (self.log)(&format!("migration {migration}: {error:#}"));
                    (Err(format!("{error:#}")), Vec::new())
                }
            };
            link::send(&mut stream, &answer, &body)?;
        }
    }
}

/// Gives the firmware the sealing keys that migrations and restores have stored in `state`.
pub fn load_keyring(state: &Path) -> Result<()> {
    Keyring::load(state).map(drop)
}

/// Drops an incoming migration without the source's word. Once we have said that we are ready,
/// the source may have committed, and then this loses the enclaves: so it needs `force`.
pub fn cancel(id: Id, force: bool) -> Result<()> {
    let journal = Journal::at(id);
    let _lock = journal.lock(true)?;
    ensure!(
        force || !journal.has("ready"),
        "the source may have committed, and then only this machine can run the enclaves: \
         use --resume or --cancel there, or give --force if the source is gone for good"
    );
    Restoration(&journal).discard()
}
