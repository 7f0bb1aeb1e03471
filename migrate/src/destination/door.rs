//! Lets sources in. Strangers wait in a lobby of their own, so they never take a source's place.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nestedsgx_lobby::{Lobby, Seat, Timed};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::journal::Id;
use crate::link;
use crate::message::{Greeting, VERSION};

const MAX_STRANGERS: usize = 128;
/// Connections that a cut link has left behind are the first to make room.
const MAX_SOURCES: usize = 640;
/// For TLS and the greeting together.
const HANDSHAKE: Duration = Duration::from_secs(30);
/// How long an authenticated connection may be unused. The source makes a new one if it needs to.
const IDLE: Duration = Duration::from_secs(3600);

pub type Stream = StreamOwned<ServerConnection, Timed>;

pub struct Door {
    config: Arc<ServerConfig>,
    patience: Duration,
    pub strangers: Lobby<IpAddr>,
    pub sources: Lobby<Id>,
    /// The addresses from which a source has authenticated.
    known: Mutex<HashSet<IpAddr>>,
    pub turned_away: AtomicU64,
}

impl Door {
    pub fn new(config: Arc<ServerConfig>, known: HashSet<IpAddr>) -> Self {
        Self {
            config,
            patience: HANDSHAKE,
            strangers: Lobby::new(MAX_STRANGERS),
            sources: Lobby::new(MAX_SOURCES),
            known: known.into(),
            turned_away: AtomicU64::new(0),
        }
    }

    fn known(&self) -> MutexGuard<'_, HashSet<IpAddr>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(
        &self,
        visitor: Timed,
        peer: IpAddr,
        seat: Seat<IpAddr>,
    ) -> Result<(Stream, Id, Seat<'_, Id>)> {
        let mut stream = StreamOwned::new(ServerConnection::new(self.config.clone())?, visitor);
        let (Greeting { version, migration }, _) = link::receive(&mut stream)?;
        drop(seat);
        let seat = self.sources.enter(migration, false, &stream.sock);
        self.known().insert(peer);
        link::configure(stream.sock.lift_deadline(), IDLE)?;
        if version != VERSION {
            let cause = format!(
                "its agent speaks version {VERSION}, not {version}: install the same release on both machines"
            );
            link::send(&mut stream, &Err::<(), _>(&cause), &[])?;
            return Err(anyhow!(cause));
        }
        link::send(&mut stream, &Ok::<_, ()>(()), &[])?;
        Ok((stream, migration, seat))
    }

    pub fn serve(
        &self,
        listener: &TcpListener,
        log: fn(&str),
        converse: impl Fn(Stream, Id, SocketAddr) -> Result<()> + Sync,
    ) -> ! {
        let attend = |visitor, peer: SocketAddr, seat: Seat<'_, IpAddr>| {
            let outcome = self
                .admit(visitor, peer.ip(), seat)
                .inspect_err(|_| _ = self.turned_away.fetch_add(1, Relaxed))
                .and_then(|(stream, migration, _seat)| converse(stream, migration, peer));
            if let Err(error) = outcome {
                log(&format!("{peer}: {error:#}"));
            }
        };
        let is_known = |address| self.known().contains(&address);
        self.strangers
            .serve(listener, self.patience, is_known, attend)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::Route;
    use crate::tls::tests::self_signed;
    use rustls::ClientConnection;
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::thread;

    /// A door behind which each request is sent back.
    fn echoing(patience: Duration) -> (SocketAddr, Arc<rustls::ClientConfig>) {
        let (_folder, credentials) = self_signed();
        let mut door = Door::new(credentials.server().unwrap(), HashSet::new());
        door.patience = patience;
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let echo = |mut stream: Stream, _, _| loop {
            let (number, _): (u8, _) = link::receive(&mut stream)?;
            link::send(&mut stream, &Ok::<_, ()>(number), &[])?;
        };
        thread::spawn(move || door.serve(&listener, |_| {}, echo));
        (address, credentials.client().unwrap())
    }

    #[test]
    fn strangers_keep_no_source_out_and_push_none_out() {
        let (address, config) = echoing(IDLE);
        let route = Route::new(&address.to_string(), config, Id::random().unwrap()).unwrap();
        let mut before = route.connect().unwrap();
        let connect = |_| TcpStream::connect(address).unwrap();
        let mut strangers: Vec<_> = (0..300).map(connect).collect();
        let mut after = route.connect().unwrap();
        assert_eq!(before.ask::<u8>(&1, &[]).unwrap().0, 1);
        assert_eq!(after.ask::<u8>(&2, &[]).unwrap().0, 2);
        for stranger in &mut strangers[..300 - MAX_STRANGERS] {
            assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
        }
    }

    #[test]
    fn a_handshake_that_trickles_is_ended() {
        let (address, _) = echoing(Duration::from_millis(300));
        let mut stranger = TcpStream::connect(address).unwrap();
        // The header of a record with 16,000 bytes.
        stranger.write_all(&[22, 3, 1, 0x3e, 0x80]).unwrap();
        let is_ended = (0..3000).any(|_| {
            thread::sleep(Duration::from_millis(20));
            stranger.write_all(&[1]).is_err()
        });
        assert!(is_ended);
    }

    #[test]
    fn a_source_of_another_version_is_refused_by_name() {
        let (address, config) = echoing(IDLE);
        let connection = ClientConnection::new(config, address.ip().into()).unwrap();
        let mut stream = StreamOwned::new(connection, TcpStream::connect(address).unwrap());
        (stream.write_all(b"\0\0\0\x1b\0\0\0\0{\"version\":1,\"migration\":7}")).unwrap();
        let (answer, _): (Result<(), String>, _) = link::receive(&mut stream).unwrap();
        assert!(answer.unwrap_err().contains("speaks version 2, not 1"));
    }
}
