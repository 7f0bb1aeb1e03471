//! The open connections, and whose turn it is. Each user waits only for their own.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};

/// How many of one user's connections are served at once. Their others wait.
const SERVED_FOR_A_USER: usize = 16;
/// How many connections one user may have open.
const OPEN_FOR_A_USER: usize = 256;
/// How many all may have open: fewer than the usual limit on descriptors.
const OPEN: usize = 768;

/// A client's socket, and the user at its other end.
pub struct Connection {
    pub user: u32,
    pub stream: UnixStream,
}

/// The open connections, oldest first.
#[derive(Default)]
pub struct Connections {
    open: Mutex<Vec<Arc<Connection>>>,
    changed: Condvar,
}

impl Connections {
    /// Takes a connection in, unless its user has too many. When the service is full, it ends the
    /// oldest connection of those users who have the most.
    pub fn admit(&self, new: Connection) -> Option<Arc<Connection>> {
        let mut open = self.open.lock().unwrap();
        let mut counts = HashMap::<u32, usize>::new();
        for connection in open.iter() {
            *counts.entry(connection.user).or_default() += 1;
        }
        if counts.get(&new.user) == Some(&OPEN_FOR_A_USER) {
            return None;
        }
        if open.len() == OPEN {
            let most = counts.values().max();
            let oldest = open.iter().position(|it| counts.get(&it.user) == most)?;
            // It fails only if the client has already gone.
            let _ = open.remove(oldest).stream.shutdown(Shutdown::Both);
            self.changed.notify_all();
        }
        open.push(Arc::new(new));
        open.last().cloned()
    }

    /// Waits until the connection may be served, or has been ended.
    pub fn await_turn(&self, connection: &Arc<Connection>) {
        let open = self.open.lock().unwrap();
        drop(
            self.changed
                .wait_while(open, |open| must_wait(open, connection)),
        );
    }

    /// Gives the connection's place to the next.
    pub fn remove(&self, connection: &Arc<Connection>) {
        let mut open = self.open.lock().unwrap();
        open.retain(|it| !Arc::ptr_eq(it, connection));
        self.changed.notify_all();
    }
}

fn must_wait(open: &[Arc<Connection>], connection: &Arc<Connection>) -> bool {
    let own = open.iter().filter(|it| it.user == connection.user);
    let mut waiting = own.skip(SERVED_FOR_A_USER);
    waiting.any(|it| Arc::ptr_eq(it, connection))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// One descriptor for each, so that a full service fits the usual limit.
    fn connect(connections: &Connections, user: u32) -> Option<Arc<Connection>> {
        let stream = std::os::fd::OwnedFd::from(UnixDatagram::unbound().unwrap()).into();
        connections.admit(Connection { user, stream })
    }

    fn waits(connections: &Connections, connection: &Arc<Connection>) -> bool {
        must_wait(&connections.open.lock().unwrap(), connection)
    }

    fn a_user_waits_only_for_their_own_connections() {
        let connections = Connections::default();
        let hogs: Vec<_> = std::iter::from_fn(|| connect(&connections, 1)).collect();
        assert_eq!(hogs.len(), OPEN_FOR_A_USER);
        assert!(!waits(&connections, &connect(&connections, 2).unwrap()));
        assert!(waits(&connections, &hogs[SERVED_FOR_A_USER]));
        connections.remove(&hogs[0]);
        connections.await_turn(&hogs[SERVED_FOR_A_USER]);
        assert!(waits(&connections, &hogs[SERVED_FOR_A_USER + 1]));
    }

    fn a_full_service_ends_a_connection_of_those_who_have_most() {
        let connections = Connections::default();
        let modest = connect(&connections, 0).unwrap();
        let (stream, mut client) = UnixStream::pair().unwrap();
        let first_of_a_hog = connections.admit(Connection { user: 1, stream });
        for number in 0..OPEN as u32 - 2 {
            connect(&connections, 1 + number.div_ceil(2)).unwrap();
        }
        assert!(!waits(&connections, &connect(&connections, 9999).unwrap()));
        assert_eq!(std::io::Read::read(&mut client, &mut [0]).unwrap(), 0);
        let open = connections.open.lock().unwrap();
        assert!(open.len() == OPEN && Arc::ptr_eq(&open[0], &modest));
        drop(first_of_a_hog);
    }

    /// One after the other, since together they have more descriptors than a process usually may.
    #[test]
    fn no_user_keeps_another_from_being_served() {
        a_user_waits_only_for_their_own_connections();
        a_full_service_ends_a_connection_of_those_who_have_most();
    }
}
