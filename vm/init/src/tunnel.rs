//! TCP connections from the guest to the servers of `--reach`, all over one serial port.
//!
//! Both ends run this code. The guest names a server only by its index, so it can reach no other.
//! Each connection has a few frames in flight at most, and one that stalls holds up no other.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use crate::{CHUNK, chunks, send_chunk};

/// How many frames of data may be unacknowledged.
const WINDOW: usize = 8;
/// A frame is a chunk: its kind, its connection's number, and its data.
const HEADER: usize = 1 + size_of::<u32>();

/// Its data is the server's index.
const OPEN: u8 = 0;
/// Without data, it is the end of the stream.
const DATA: u8 = 1;
const ACKNOWLEDGE: u8 = 2;
const RESET: u8 = 3;

struct Connection {
    data: SyncSender<Vec<u8>>,
    acknowledgements: SyncSender<()>,
}

pub struct Tunnel {
    port: Mutex<File>,
    connections: Mutex<HashMap<u32, Connection>>,
    opened: AtomicUsize,
    sending: AtomicUsize,
}

impl Tunnel {
    pub fn new(port: File) -> Arc<Self> {
        Arc::new(Self {
            port: Mutex::new(port),
            connections: Mutex::default(),
            opened: AtomicUsize::new(0),
            sending: AtomicUsize::new(0),
        })
    }

    fn connections(&self) -> MutexGuard<'_, HashMap<u32, Connection>> {
        self.connections.lock().expect("no holder panics")
    }

    fn send(&self, kind: u8, number: u32, data: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &number.to_le_bytes(), data].concat();
        send_chunk(&*self.port.lock().expect("no holder panics"), &frame)
    }

    fn reset(&self, number: u32) {
        if self.connections().remove(&number).is_some() {
            // If this fails, the other end is gone.
            let _ = self.send(RESET, number, &[]);
        }
    }

    /// Sends a stream to its end, and waits until the other end has passed all of it on.
    fn upload(&self, number: u32, mut stream: &TcpStream, acks: Receiver<()>) -> io::Result<()> {
        let (mut buffer, mut in_flight) = (vec![0; CHUNK - HEADER], 0);
        loop {
            let length = stream.read(&mut buffer)?;
            self.send(DATA, number, &buffer[..length])?;
            in_flight += 1;
            while in_flight == WINDOW || (length == 0 && in_flight > 0) {
                acks.recv().map_err(io::Error::other)?;
                in_flight -= 1;
            }
            if length == 0 {
                return Ok(());
            }
        }
    }

    fn download(
        &self,
        number: u32,
        mut stream: &TcpStream,
        data: Receiver<Vec<u8>>,
    ) -> io::Result<()> {
        loop {
            let data = data.recv().map_err(io::Error::other)?;
            stream.write_all(&data)?;
            self.send(ACKNOWLEDGE, number, &[])?;
            if data.is_empty() {
                return stream.shutdown(Shutdown::Write);
            }
        }
    }

    fn carry(&self, number: u32, stream: &TcpStream, data: Receiver<Vec<u8>>, acks: Receiver<()>) {
        let _ = stream.set_nodelay(true);
        let abort = |_| {
            self.reset(number);
            // The peer must not take this for the end of the stream, so closing is to reset it.
            let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
            let _ = stream.shutdown(Shutdown::Read);
        };
        thread::scope(|scope| {
            let download = || self.download(number, stream, data).unwrap_or_else(abort);
            (thread::Builder::new().spawn_scoped(scope, download))
                .and_then(|_| self.upload(number, stream, acks))
                .unwrap_or_else(abort);
            self.sending.fetch_sub(1, Ordering::Relaxed);
        });
        self.connections().remove(&number);
    }

    fn start(
        self: &Arc<Self>,
        number: u32,
        connect: impl FnOnce() -> Option<TcpStream> + Send + 'static,
    ) {
        let (data, acks) = (sync_channel(WINDOW), sync_channel(WINDOW));
        let connection = Connection {
            data: data.0,
            acknowledgements: acks.0,
        };
        self.connections().insert(number, connection);
        self.sending.fetch_add(1, Ordering::Relaxed);
        let give_up = move |tunnel: &Self| {
            tunnel.reset(number);
            tunnel.sending.fetch_sub(1, Ordering::Relaxed);
        };
        let tunnel = Arc::clone(self);
        let started = thread::Builder::new().spawn(move || match connect() {
            Some(stream) => tunnel.carry(number, &stream, data.1, acks.1),
            None => give_up(&tunnel),
        });
        if started.is_err() {
            give_up(self);
        }
    }

    /// Carries a client's connection to the server with this index.
    pub fn open(self: &Arc<Self>, client: TcpStream, server: usize) {
        let number = self.opened.fetch_add(1, Ordering::Relaxed) as u32;
        let tunnel = Arc::clone(self);
        self.start(number, move || {
            let sent = tunnel.send(OPEN, number, &server.to_le_bytes());
            sent.ok().map(|()| client)
        });
    }

    /// Whether some of what this end's peers have sent, or may yet send, is not delivered.
    pub fn is_sending(&self) -> bool {
        self.sending.load(Ordering::Relaxed) > 0
    }

    /// Takes in the other end's frames, up to the port's end. `connect` calls a server.
    pub fn receive(
        self: &Arc<Self>,
        port: impl Read,
        connect: impl FnOnce(usize) -> Option<TcpStream> + Clone + Send + 'static,
    ) {
        for frame in chunks(port) {
            let Some((&[kind, a, b, c, d], data)) = frame.split_first_chunk() else {
                return;
            };
            let number = u32::from_le_bytes([a, b, c, d]);
            if let (OPEN, Ok(server)) = (kind, data.try_into()) {
                let connect = connect.clone();
                self.start(number, move || connect(usize::from_le_bytes(server)));
                continue;
            }
            let mut connections = self.connections();
            // A channel is full only if the other end ignores the window.
            match (kind, connections.get(&number)) {
                (DATA, Some(it)) => _ = it.data.try_send(data.into()),
                (ACKNOWLEDGE, Some(it)) => _ = it.acknowledgements.try_send(()),
                _ => _ = connections.remove(&number),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    /// Gives a way to connect through a tunnel whose server 0 echoes.
    fn tunnel() -> impl Fn(usize) -> TcpStream {
        let echo = |server| {
            let (ours, theirs) = pair();
            thread::spawn(move || io::copy(&mut &theirs, &mut &theirs));
            (server == 0).then_some(ours)
        };
        let [guest, _host] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|port| {
            let tunnel = Tunnel::new(OwnedFd::from(port.try_clone().unwrap()).into());
            let receiver = Arc::clone(&tunnel);
            thread::spawn(move || receiver.receive(port, echo));
            tunnel
        });
        move |server| {
            let (client, accepted) = pair();
            guest.open(accepted, server);
            client
        }
    }

    #[test]
    fn a_stalled_connection_holds_up_no_other() {
        let connect = tunnel();
        let mut stalled = connect(0);
        stalled
            .set_write_timeout(Some(Duration::from_millis(200)))
            .unwrap();
        while stalled.write(&[0; 1 << 16]).is_ok() {}

        let sent: Vec<_> = (0..3_000_000u32).map(|it| (it % 251) as u8).collect();
        let (stream, mut received) = (connect(0), Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                (&stream)
                    .write_all(&sent)
                    .and_then(|()| stream.shutdown(Shutdown::Write))
            });
            (&stream).read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }

    #[test]
    fn a_server_that_cannot_be_called_resets_its_client() {
        let error = tunnel()(1).read(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
}
