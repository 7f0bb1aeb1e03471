//! The connections that a source makes to an agent.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use nestedsgx_migrate_core::journal::Id;
use nestedsgx_net::Endpoint;
use nestedsgx_net::frame::{Broken, receive, send};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::message::{Greeting, VERSION};

/// How long a peer may be silent when it owes us bytes.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn configure(socket: &TcpStream, silence: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(silence))?;
    socket.set_write_timeout(Some(TIMEOUT))
}

/// The way to one migration on one destination.
pub struct Route {
    agent: Endpoint,
    migration: Id,
    pub bytes_sent: AtomicU64,
    /// What errors call the other machine.
    pub peer: &'static str,
}

impl Route {
    pub fn new(address: &str, config: Arc<ClientConfig>, migration: Id) -> Result<Self> {
        let wrong = || anyhow!("the agent's address must be HOST:PORT, not {address:?}");
        Ok(Self {
            agent: Endpoint::new(address, config).ok_or_else(wrong)?,
            migration,
            bytes_sent: AtomicU64::new(0),
            peer: "destination",
        })
    }

    pub fn connect(&self) -> Result<Link<'_>> {
        let attempt = || {
            let (tls, socket) = self.agent.connect(TIMEOUT / 4).map_err(Broken)?;
            configure(&socket, TIMEOUT).map_err(Broken)?;
            let stream = StreamOwned::new(tls, socket);
            let mut link = Link {
                stream,
                route: self,
            };
            let greeting = Greeting {
                version: VERSION,
                migration: self.migration,
            };
            link.tell(&greeting, &[])?;
            Ok::<_, Error>(link)
        };
        attempt().with_context(|| format!("cannot reach the agent at {}", self.agent.address))
    }
}

pub struct Link<'a> {
    stream: StreamOwned<ClientConnection, TcpStream>,
    route: &'a Route,
}

impl Link<'_> {
    /// Our address and the destination's.
    pub fn ends(&self) -> Result<[IpAddr; 2]> {
        let socket = &self.stream.sock;
        let [ours, theirs] = [socket.local_addr(), socket.peer_addr()].map(|it| it.map_err(Broken));
        Ok([ours?, theirs?].map(|end| end.ip().to_canonical()))
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        body: &[u8],
    ) -> Result<(T, Vec<u8>)> {
        let sent = send(&mut self.stream, request, body)? as u64;
        self.route.bytes_sent.fetch_add(sent, Ordering::Relaxed);
        let (answer, body): (Result<T, String>, _) = receive(&mut self.stream)?;
        let answer = answer.map_err(|cause| anyhow!("the {} refuses: {cause}", self.route.peer))?;
        Ok((answer, body))
    }

    pub fn tell(&mut self, request: &impl Serialize, body: &[u8]) -> Result<()> {
        self.ask::<()>(request, body).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::OwnedFd;

    #[test]
    fn the_ends_of_a_connection_that_was_cut_are_worth_a_new_one() {
        let (_folder, credentials) = crate::test_credentials::self_signed();
        let config = credentials.client().unwrap();
        let route = Route::new("127.0.0.1:1", config.clone(), Id::random().unwrap()).unwrap();
        let unconnected = OwnedFd::from(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let connection = ClientConnection::new(config, "127.0.0.1".try_into().unwrap()).unwrap();
        let link = Link {
            stream: StreamOwned::new(connection, unconnected.into()),
            route: &route,
        };
        assert!(link.ends().unwrap_err().is::<Broken>());
    }
}
