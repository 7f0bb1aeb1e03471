//! The agent, which takes in migrations and gives the fleet's roots to machines that join.
//! It keeps nothing that it could not find again.

mod arrival;
mod door;
mod metrics;
pub(crate) mod readiness;
pub(crate) mod restoration;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use nestedsgx_fleet::Store;
use serde_json::Value;

use crate::journal::{self, Id, Journal, Role};
use crate::link::{self, Broken};
use crate::{Credentials, Criu, certificates, split};
use arrival::Arrival;
use door::{Door, Stream};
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
    fleet: Store,
    log: fn(&str),
    options: Options,
    counters: Counters,
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

impl Agent {
    pub fn new(
        credentials: &Credentials,
        criu: Criu,
        state: &Path,
        log: fn(&str),
        options: Options,
    ) -> Result<Self> {
        let config = credentials.server()?;
        certificates::supplied(options.certificates.as_deref())?;
        let fleet = Store::open(state)?;
        fleet.load()?;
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
            fleet,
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
                .context("its agent does not know the request")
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
