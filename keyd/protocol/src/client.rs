//! Asking a key service.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde::de::DeserializeOwned;

use crate::wire::{self, Timed};
use crate::{Evidence, Granted, Hex, Request};

const TO_CONNECT: Duration = Duration::from_secs(10);
const TO_ANSWER: Duration = Duration::from_secs(60);
/// Enough for a supervisor to start a service again.
const RETRY_FOR: Duration = Duration::from_secs(3);

pub struct Client {
    address: String,
    name: ServerName<'static>,
    config: Arc<ClientConfig>,
}

impl Client {
    pub fn new(address: &str, config: Arc<ClientConfig>) -> Result<Self> {
        let name = (address.rsplit_once(':'))
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .and_then(|(host, _)| host.trim_matches(['[', ']']).to_owned().try_into().ok())
            .with_context(|| format!("the key service must be HOST:PORT, not {address:?}"))?;
        Ok(Self {
            address: address.into(),
            name,
            config,
        })
    }

    fn exchange<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Result<T>> {
        let mut socket = Err(ErrorKind::AddrNotAvailable.into());
        for address in self.address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, TO_CONNECT));
        }
        let tls = ClientConnection::new(self.config.clone(), self.name.clone());
        let socket = Timed::new(socket?, TO_ANSWER)?;
        let mut stream = StreamOwned::new(tls.map_err(io::Error::other)?, socket);
        // If our certificate is refused, the alert that says so is still there to be read.
        let sent = wire::send(&mut stream, request);
        let answer = match (sent, wire::receive::<Result<T, String>>(&mut stream)) {
            (_, Ok(answer)) => answer,
            (Err(first), Err(second)) if second.kind() != ErrorKind::InvalidData => Err(first)?,
            (_, Err(error)) => Err(error)?,
        };
        Ok(match answer {
            Ok(answer) => answer.map_err(|cause| anyhow!("the key service refuses: {cause}")),
            Err(cause) => Err(anyhow!("cannot read the key service's answer: {cause}")),
        })
    }

    fn unreachable(&self, error: &io::Error) -> anyhow::Error {
        let cause = match error.kind() {
            ErrorKind::UnexpectedEof => "the connection was closed".into(),
            ErrorKind::InvalidData => format!("TLS failed: {error}"),
            _ => error.to_string(),
        };
        anyhow!("cannot reach the key service at {}: {cause}", self.address)
    }

    /// Asks once.
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        (self.exchange(request)).map_err(|error| self.unreachable(&error))?
    }

    /// Asks again if the connection breaks: the same sessions get the same share. `made_under` is
    /// as in [`Request::Share`].
    pub fn share(&self, requests: Vec<Evidence>, made_under: Option<Hex>) -> Result<Granted> {
        let (count, request) = (requests.len(), Request::Share(requests, made_under));
        let mut first_failure = None;
        let granted: Granted = loop {
            let error = match self.exchange(&request) {
                Ok(answer) => break answer?,
                Err(error) => error,
            };
            let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
            if error.kind() == ErrorKind::InvalidData || waited > RETRY_FOR {
                return Err(self.unreachable(&error));
            }
            std::thread::sleep(Duration::from_millis(500));
        };
        ensure!(
            granted.grants.len() == count,
            "the key service's answer lacks a grant"
        );
        Ok(granted)
    }
}
