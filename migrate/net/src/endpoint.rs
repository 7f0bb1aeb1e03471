//! The address of a server, and the TLS settings with which to reach it.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

/// A server whose certificate must name the host in its address.
pub struct Endpoint {
    pub address: String,
    name: ServerName<'static>,
    config: Arc<ClientConfig>,
}

impl Endpoint {
    /// Returns `None` unless `address` is `HOST:PORT`.
    pub fn new(address: &str, config: Arc<ClientConfig>) -> Option<Self> {
        let (host, port) = address.rsplit_once(':')?;
        port.parse::<u16>().ok()?;
        Some(Self {
            address: address.into(),
            name: host.trim_matches(['[', ']']).to_owned().try_into().ok()?,
            config,
        })
    }

    /// Connects to the first of the host's addresses that answers. The handshake is still to come.
    pub fn connect(&self, timeout: Duration) -> io::Result<(ClientConnection, TcpStream)> {
        let mut socket = Err(ErrorKind::AddrNotAvailable.into());
        for address in self.address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let tls = ClientConnection::new(self.config.clone(), self.name.clone());
        Ok((tls.map_err(io::Error::other)?, socket?))
    }
}
