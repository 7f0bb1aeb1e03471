//! Asking a key service.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_net::{Credentials, DeadlineStream, Endpoint};
use rustls::StreamOwned;
use serde::de::DeserializeOwned;

use crate::{Evidence, Granted, Hex, Request, wire};

const TO_CONNECT: Duration = Duration::from_secs(10);
const TO_ANSWER: Duration = Duration::from_secs(60);
/// Enough for a supervisor to start a service again.
const RETRY_FOR: Duration = Duration::from_secs(3);

/// The way to a key service.
pub struct Client(Endpoint);

impl Client {
    /// `address` is `HOST:PORT`, and the service's certificate must name that host.
    pub fn new(address: &str, credentials: &Credentials) -> Result<Self> {
        let service = Endpoint::new(address, credentials.client()?).map(Self);
        service.with_context(|| format!("the key service must be HOST:PORT, not {address:?}"))
    }

    fn exchange<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Result<T>> {
        let (tls, socket) = self.0.connect(TO_CONNECT)?;
        let mut stream = StreamOwned::new(tls, DeadlineStream::new(socket, TO_ANSWER)?);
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
        anyhow!(
            "cannot reach the key service at {}: {cause}",
            self.0.address
        )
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
