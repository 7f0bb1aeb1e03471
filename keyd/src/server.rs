//! Connections: a thread for each, and bounds on their number and their time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use nestedsgx_keyd_protocol::Hex;
use nestedsgx_keyd_protocol::wire::{self, Timed};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use sha2::{Digest, Sha256};

use crate::Service;
use crate::record::Client;

const MAX_CONNECTIONS: usize = 256;
/// Those that have shown no certificate yet. One more ends the oldest, so that idle connections
/// cannot keep clients out.
const MAX_STRANGERS: usize = 128;
/// For the handshake and the request together, and again for the answer.
const DEADLINE: Duration = Duration::from_secs(30);

struct Server {
    service: Service,
    config: Arc<ServerConfig>,
    strangers: Mutex<VecDeque<Arc<TcpStream>>>,
    failures: Sender<Error>,
}

/// Serves until the token or the disk fails. `config` must ask for clients' certificates.
pub fn serve(
    service: Service,
    config: Arc<ServerConfig>,
    address: SocketAddr,
) -> Result<Infallible> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    (service.say)(&format!("listening on {}", listener.local_addr()?));
    let (failures, failure) = mpsc::channel();
    let server = Arc::new(Server {
        service,
        config,
        strangers: Mutex::default(),
        failures,
    });
    thread::spawn(move || {
        loop {
            if server.accept(&listener).is_err() {
                // Out of descriptors or threads, most likely.
                thread::sleep(Duration::from_millis(100));
            }
        }
    });
    Err(failure.recv()?.context("the service has stopped"))
}

impl Server {
    fn with_strangers(&self, change: impl FnOnce(&mut VecDeque<Arc<TcpStream>>)) {
        change(
            &mut self
                .strangers
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        );
    }

    fn accept(self: &Arc<Self>, listener: &TcpListener) -> io::Result<()> {
        let (socket, peer) = listener.accept()?;
        if Arc::strong_count(self) > MAX_CONNECTIONS {
            return Ok(());
        }
        let handle = Arc::new(socket.try_clone()?);
        self.with_strangers(|strangers| {
            strangers.push_back(handle.clone());
            for oldest in strangers.drain(..strangers.len().saturating_sub(MAX_STRANGERS)) {
                let _ = oldest.shutdown(Shutdown::Both);
            }
        });
        let server = self.clone();
        let work = move || {
            let greeted = server.greet(socket);
            server.with_strangers(|all| all.retain(|other| !Arc::ptr_eq(other, &handle)));
            if let Err(error) = greeted.and_then(|stream| server.converse(stream, peer)) {
                (server.service.say)(&format!("{peer}: {error:#}"));
            }
        };
        thread::Builder::new().spawn(work).map(drop)
    }

    fn greet(&self, socket: TcpStream) -> Result<StreamOwned<ServerConnection, Timed>> {
        let mut socket = Timed::new(socket, DEADLINE)?;
        let mut tls = ServerConnection::new(self.config.clone())?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket).context("TLS failed")?;
        }
        Ok(StreamOwned::new(tls, socket))
    }

    fn converse(
        &self,
        mut stream: StreamOwned<ServerConnection, Timed>,
        peer: SocketAddr,
    ) -> Result<()> {
        let certificate = stream.conn.peer_certificates().and_then(<[_]>::first);
        let client = Client {
            address: peer.to_string(),
            certificate: Hex::of(Sha256::digest(
                certificate.context("it has no certificate")?,
            )),
        };
        let request = wire::receive(&mut stream)?;
        match self.service.answer(&client, request) {
            Ok(answer) => {
                stream.sock.renew(DEADLINE);
                Ok(wire::send(&mut stream, &answer)?)
            }
            // With no answer, the client asks again, and may find the service restarted.
            Err(failure) => Ok(self.failures.send(failure)?),
        }
    }
}
