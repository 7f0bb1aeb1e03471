//! Connections: a thread for each, and bounds on their number and their time.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use nestedsgx_keyd_protocol::{Hex, wire};
use nestedsgx_net::{DeadlineStream, Limiter, Permit};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use sha2::{Digest, Sha256};

use crate::Service;
use crate::record::Client;

const MAX_CLIENTS: usize = 256;
/// The most connections with no certificate yet. They wait apart, so that they cannot keep clients out.
const MAX_HANDSHAKES: usize = 128;
/// The time for the handshake and the request together, and again for the answer.
const DEADLINE: Duration = Duration::from_secs(30);

struct Server {
    service: Service,
    config: Arc<ServerConfig>,
    clients: Limiter<IpAddr>,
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
    let bound = listener.local_addr()?;
    log::info!("listening on {bound}");
    let (failures, failure) = mpsc::channel();
    let server = Server {
        service,
        config,
        clients: Limiter::new(MAX_CLIENTS),
        failures,
    };
    thread::spawn(move || {
        let handle = |socket, peer, permit: Permit<'_, IpAddr>| {
            if let Err(error) = server.handle_connection(socket, peer, permit) {
                log::warn!("{peer}: {error:#}");
            }
        };
        Limiter::new(MAX_HANDSHAKES).serve(&listener, DEADLINE, |_| false, handle)
    });
    Err(failure.recv()?.context("the service has stopped"))
}

impl Server {
    fn handle_connection(
        &self,
        mut socket: DeadlineStream,
        peer: SocketAddr,
        permit: Permit<IpAddr>,
    ) -> Result<()> {
        let mut tls = ServerConnection::new(self.config.clone())?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket).context("TLS failed")?;
        }
        drop(permit);
        let _permit = self.clients.admit(peer.ip(), false, &socket);
        let mut stream = StreamOwned::new(tls, socket);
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
