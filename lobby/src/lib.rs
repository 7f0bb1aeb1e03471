//! Room for a bounded number of connections, in which a newcomer always finds a place.

mod timed;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

pub use timed::Timed;

struct Occupant<Party> {
    party: Party,
    is_favoured: bool,
    socket: Arc<TcpStream>,
}

/// When it is full, the party with the most connections loses its oldest. Favoured ones go last.
pub struct Lobby<Party> {
    capacity: usize,
    /// The oldest first.
    occupants: Mutex<Vec<Occupant<Party>>>,
}

/// Is given up when it is dropped.
pub struct Seat<'a, Party>(&'a Lobby<Party>, Arc<TcpStream>);

fn who_leaves<Party: Eq + Hash>(occupants: &[(Party, bool)]) -> Option<usize> {
    let mut counts = HashMap::new();
    for (party, _) in occupants {
        *counts.entry(party).or_insert(0) += 1;
    }
    (0..occupants.len()).max_by_key(|&index| {
        let (party, is_favoured) = &occupants[index];
        (!is_favoured, counts[party], Reverse(index))
    })
}

impl<Party> Lobby<Party> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            occupants: Mutex::default(),
        }
    }

    fn occupants(&self) -> MutexGuard<'_, Vec<Occupant<Party>>> {
        (self.occupants.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn occupied(&self) -> usize {
        self.occupants().len()
    }
}

impl<Party: Copy + Eq + Hash> Lobby<Party> {
    pub fn enter(&self, party: Party, is_favoured: bool, visitor: &Timed) -> Seat<'_, Party> {
        let mut occupants = self.occupants();
        if occupants.len() >= self.capacity {
            let all = occupants.iter().map(|one| (one.party, one.is_favoured));
            if let Some(index) = who_leaves(&all.collect::<Vec<_>>()) {
                // This wakes the thread that reads it.
                let _ = occupants.remove(index).socket.shutdown(Shutdown::Both);
            }
        }
        occupants.push(Occupant {
            party,
            is_favoured,
            socket: visitor.socket.clone(),
        });
        Seat(self, visitor.socket.clone())
    }
}

impl<Party> Drop for Seat<'_, Party> {
    fn drop(&mut self) {
        (self.0.occupants()).retain(|one| !Arc::ptr_eq(&one.socket, &self.1));
    }
}

/// One IPv6 host has a whole /64 to choose from.
fn party(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

impl Lobby<IpAddr> {
    /// Gives each connection a seat, a thread and `patience`.
    pub fn serve(
        &self,
        listener: &TcpListener,
        patience: Duration,
        is_favoured: impl Fn(IpAddr) -> bool,
        attend: impl Fn(Timed, SocketAddr, Seat<'_, IpAddr>) + Sync,
    ) -> ! {
        let attend = &attend;
        thread::scope(|scope| {
            loop {
                let Ok((socket, peer)) = listener.accept() else {
                    // Out of descriptors, most likely.
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                let Ok(visitor) = Timed::new(socket, patience) else {
                    continue;
                };
                let address = peer.ip().to_canonical();
                let peer = SocketAddr::new(address, peer.port());
                let seat = self.enter(party(address), is_favoured(address), &visitor);
                let work = move || attend(visitor, peer, seat);
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greediest_party_leaves_first_and_a_favoured_one_last() {
        let (no, yes) = (false, true);
        assert_eq!(who_leaves(&[('a', no), ('b', no), ('c', no)]), Some(0));
        assert_eq!(who_leaves(&[('a', no), ('b', no), ('b', no)]), Some(1));
        assert_eq!(who_leaves(&[('a', yes), ('a', yes), ('b', no)]), Some(2));
        let of = |address: &str| party(address.parse().unwrap());
        assert_eq!(of("2001:db8::1"), of("2001:db8::ffff:2"));
        assert_ne!(of("2001:db8::1"), of("2001:db8:0:1::1"));
    }
}
