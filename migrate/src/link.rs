//! One connection. A frame is two lengths (32 bits, big-endian), JSON, and raw bytes.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::journal::Id;
use crate::message::{Greeting, VERSION};

const MAX_PART: usize = 4 << 20;
const TOO_LARGE: &str = "a message is too large";
/// How long a peer may be silent when it owes us bytes.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A failure that a new connection may cure.
#[derive(Debug)]
pub struct Broken(io::Error);

impl fmt::Display for Broken {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            io::ErrorKind::UnexpectedEof => write!(out, "the peer closed the connection"),
            io::ErrorKind::WouldBlock => write!(out, "the peer does not answer"),
            io::ErrorKind::InvalidData => write!(out, "TLS failed: {}", self.0),
            _ => self.0.fmt(out),
        }
    }
}

impl std::error::Error for Broken {}

/// Gives the number of bytes written.
pub fn send(stream: &mut impl Write, head: &impl Serialize, body: &[u8]) -> Result<usize> {
    let head = serde_json::to_vec(head)?;
    ensure!(head.len().max(body.len()) <= MAX_PART, TOO_LARGE);
    let lengths = [head.len(), body.len()].map(|length| (length as u32).to_be_bytes());
    // A small frame leaves in one piece, and a large body is not copied.
    let (first, rest) = body.split_at(body.len().min(1 << 16));
    let start = [lengths.as_flattened(), &head, first].concat();
    for piece in [&start, rest] {
        stream.write_all(piece).map_err(Broken)?;
    }
    stream.flush().map_err(Broken)?;
    Ok(start.len() + rest.len())
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Result<(T, Vec<u8>)> {
    let mut lengths = [[0; 4]; 2];
    let start = stream.read_exact(lengths.as_flattened_mut());
    start.map_err(Broken)?;
    let [head, body] = lengths.map(|length| {
        let length = u32::from_be_bytes(length) as usize;
        (length <= MAX_PART).then(|| vec![0; length])
    });
    let (mut head, mut body) = head.zip(body).context(TOO_LARGE)?;
    stream.read_exact(&mut head).map_err(Broken)?;
    stream.read_exact(&mut body).map_err(Broken)?;
    let head = serde_json::from_slice(&head).context("the peer's message is not one of ours")?;
    Ok((head, body))
}

pub fn configure(socket: &TcpStream, silence: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(silence))?;
    socket.set_write_timeout(Some(PATIENCE))
}

/// The way to one migration on one destination.
pub struct Route {
    address: String,
    name: ServerName<'static>,
    config: Arc<ClientConfig>,
    migration: Id,
    pub bytes_sent: AtomicU64,
    /// What errors call the other machine.
    pub peer: &'static str,
}

impl Route {
    pub fn new(address: &str, config: Arc<ClientConfig>, migration: Id) -> Result<Self> {
        let wrong = || anyhow!("the agent's address must be HOST:PORT, not {address:?}");
        let (host, port) = address.rsplit_once(':').ok_or_else(wrong)?;
        ensure!(port.parse::<u16>().is_ok(), wrong());
        let host = host.trim_matches(['[', ']']).to_owned();
        Ok(Self {
            address: address.into(),
            name: host.try_into().map_err(|_| wrong())?,
            config,
            migration,
            bytes_sent: AtomicU64::new(0),
            peer: "destination",
        })
    }

    fn socket(&self) -> io::Result<TcpStream> {
        let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in self.address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE / 4));
        }
        let socket = socket?;
        configure(&socket, PATIENCE)?;
        Ok(socket)
    }

    pub fn connect(&self) -> Result<Link<'_>> {
        let attempt = || {
            let connection = ClientConnection::new(self.config.clone(), self.name.clone())?;
            let stream = StreamOwned::new(connection, self.socket().map_err(Broken)?);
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
        attempt().with_context(|| format!("cannot reach the agent at {}", self.address))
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
        let (_folder, credentials) = crate::tls::tests::self_signed();
        let config = credentials.client().unwrap();
        let route = Route::new("127.0.0.1:1", config.clone(), Id::random().unwrap()).unwrap();
        let unconnected = OwnedFd::from(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let connection = ClientConnection::new(config, route.name.clone()).unwrap();
        let link = Link {
            stream: StreamOwned::new(connection, unconnected.into()),
            route: &route,
        };
        assert!(link.ends().unwrap_err().is::<Broken>());
    }

    #[test]
    fn only_a_cut_frame_is_worth_a_new_connection() {
        let mut frame = Vec::new();
        send(&mut frame, &7, b"body").unwrap();
        assert_eq!(frame, b"\0\0\0\x01\0\0\0\x047body");
        assert_eq!(receive::<u8>(&mut &frame[..]).unwrap(), (7, b"body".into()));
        for length in 0..frame.len() {
            let error = receive::<u8>(&mut &frame[..length]).unwrap_err();
            assert!(error.is::<Broken>());
        }
        let error = receive::<u8>(&mut &[0xff; 8][..]).unwrap_err();
        assert_eq!(error.to_string(), "a message is too large");
    }
}
