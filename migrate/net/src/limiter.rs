//! A limit on the number of open connections, under which a new one is always admitted.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::DeadlineStream;

struct Connection<Peer> {
    peer: Peer,
    is_trusted: bool,
    socket: Arc<TcpStream>,
}

/// A bounded set of connections. When it is full, the peer with the most loses its oldest, and
/// trusted peers go last.
pub struct Limiter<Peer> {
    capacity: usize,
    /// The oldest first.
    connections: Mutex<Vec<Connection<Peer>>>,
}

/// A connection's place in a [`Limiter`], which is given up when this is dropped.
pub struct Permit<'a, Peer>(&'a Limiter<Peer>, Arc<TcpStream>);

fn choose_to_close<Peer: Eq + Hash>(connections: &[(Peer, bool)]) -> Option<usize> {
    let mut counts = HashMap::new();
    for (peer, _) in connections {
        *counts.entry(peer).or_insert(0) += 1;
    }
    (0..connections.len()).max_by_key(|&index| {
        let (peer, is_trusted) = &connections[index];
        (!is_trusted, counts[peer], Reverse(index))
    })
}

impl<Peer> Limiter<Peer> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            connections: Mutex::default(),
        }
    }

    fn connections(&self) -> MutexGuard<'_, Vec<Connection<Peer>>> {
        (self.connections.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self) -> usize {
        self.connections().len()
    }
}

impl<Peer: Copy + Eq + Hash> Limiter<Peer> {
    pub fn admit(&self, peer: Peer, is_trusted: bool, stream: &DeadlineStream) -> Permit<'_, Peer> {
        let mut connections = self.connections();
        if connections.len() >= self.capacity {
            let all = connections.iter().map(|one| (one.peer, one.is_trusted));
            if let Some(index) = choose_to_close(&all.collect::<Vec<_>>()) {
                // This wakes the thread that reads it.
                let _ = connections.remove(index).socket.shutdown(Shutdown::Both);
            }
        }
        connections.push(Connection {
            peer,
            is_trusted,
            socket: stream.socket.clone(),
        });
        Permit(self, stream.socket.clone())
    }
}

impl<Peer> Drop for Permit<'_, Peer> {
    fn drop(&mut self) {
        (self.0.connections()).retain(|one| !Arc::ptr_eq(&one.socket, &self.1));
    }
}

/// Returns the address under which a connection is counted. One IPv6 host has a whole /64 to choose from.
fn peer_group(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

impl Limiter<IpAddr> {
    /// Accepts connections for ever. Each gets a permit, a thread and a deadline.
    pub fn serve(
        &self,
        listener: &TcpListener,
        timeout: Duration,
        is_trusted: impl Fn(IpAddr) -> bool,
        handle: impl Fn(DeadlineStream, SocketAddr, Permit<'_, IpAddr>) + Sync,
    ) -> ! {
        let handle = &handle;
        thread::scope(|scope| {
            loop {
                let Ok((socket, peer)) = listener.accept() else {
                    // Out of descriptors, most likely.
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                let Ok(stream) = DeadlineStream::new(socket, timeout) else {
                    continue;
                };
                let address = peer.ip().to_canonical();
                let peer = SocketAddr::new(address, peer.port());
                let permit = self.admit(peer_group(address), is_trusted(address), &stream);
                let work = move || handle(stream, peer, permit);
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_with_most_connections_loses_one_first_and_a_trusted_one_last() {
        let (no, yes) = (false, true);
        assert_eq!(choose_to_close(&[('a', no), ('b', no), ('c', no)]), Some(0));
        assert_eq!(choose_to_close(&[('a', no), ('b', no), ('b', no)]), Some(1));
        assert_eq!(
            choose_to_close(&[('a', yes), ('a', yes), ('b', no)]),
            Some(2)
        );
        let of = |address: &str| peer_group(address.parse().unwrap());
        assert_eq!(of("2001:db8::1"), of("2001:db8::ffff:2"));
        assert_ne!(of("2001:db8::1"), of("2001:db8:0:1::1"));
    }
}
