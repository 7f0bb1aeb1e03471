//! The agent, which takes in migrations. It keeps nothing that it could not find again.

mod arrival;
mod keyring;
mod readiness;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::driver::Device;
use crate::journal::{Id, Journal};
use crate::link::{self, Broken, PATIENCE};
use crate::message::{Greeting, VERSION};
use crate::{Credentials, Criu};
use arrival::Arrival;
use keyring::Keyring;

const MAX_CONNECTIONS: usize = 256;
/// How long an authenticated connection may be unused. The source makes a new one if it needs to.
const IDLE: Duration = Duration::from_secs(3600);

pub struct Agent {
    config: Arc<ServerConfig>,
    criu: Criu,
    keyring: Keyring,
    log: fn(&str),
}

impl Agent {
    pub fn new(credentials: &Credentials, criu: Criu, state: &Path, log: fn(&str)) -> Result<Self> {
        let config = credentials.server()?;
        Device::open()?;
        let keyring = Keyring::load(state)?;
        Criu::probe()?;
        Ok(Self {
            config,
            criu,
            keyring,
            log,
        })
    }

    pub fn serve(self, address: SocketAddr) -> Result<std::convert::Infallible> {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        (self.log)(&format!("listening on {}", listener.local_addr()?));
        let agent = Arc::new(self);
        loop {
            let Ok((socket, peer)) = listener.accept() else {
                // Out of descriptors, most likely.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            if Arc::strong_count(&agent) > MAX_CONNECTIONS {
                continue;
            }
            let agent = agent.clone();
            let _ = thread::Builder::new().spawn(move || {
                if let Err(error) = agent.converse(socket, peer) {
                    (agent.log)(&format!("{peer}: {error:#}"));
                }
            });
        }
    }

    fn converse(&self, socket: TcpStream, peer: SocketAddr) -> Result<()> {
        link::configure(&socket, PATIENCE)?;
        let mut stream = StreamOwned::new(ServerConnection::new(self.config.clone())?, socket);
        let (greeting, _): (Greeting, _) = link::receive(&mut stream)?;
        if greeting.version != VERSION {
            let cause = format!(
                "its agent speaks version {VERSION}, not {}",
                greeting.version
            );
            link::send(&mut stream, &Err::<(), _>(&cause), &[])?;
            return Err(anyhow!(cause));
        }
        link::send(&mut stream, &Ok::<_, ()>(()), &[])?;
        link::configure(&stream.sock, IDLE)?;

        let mut arrival = Arrival::new(self, Journal::at(greeting.migration), peer);
        loop {
            let (request, body) = match link::receive(&mut stream) {
                Err(error) if error.is::<Broken>() => return Ok(()),
                received => received?,
            };
            let (answer, body) = match arrival.answer(request, &body) {
                Ok((answer, body)) => (Ok(answer), body),
                Err(error) => {
                    (self.log)(&format!("migration {}: {error:#}", greeting.migration));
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

    arrival::discard(&journal)
}
