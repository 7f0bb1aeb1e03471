//! A socket with one deadline for all its traffic, so that a trickle of bytes cannot keep it.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A TCP stream on which reads and writes fail after a deadline.
pub struct DeadlineStream {
    pub(crate) socket: Arc<TcpStream>,
    deadline: Option<Instant>,
}

impl DeadlineStream {
    pub fn new(socket: TcpStream, span: Duration) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self {
            socket: socket.into(),
            deadline: Some(Instant::now() + span),
        })
    }

    pub fn renew(&mut self, span: Duration) {
        self.deadline = Some(Instant::now() + span);
    }

    /// Ends the deadline, and gives the socket so that the caller can set time-outs of its own.
    pub fn lift_deadline(&mut self) -> &TcpStream {
        self.deadline = None;
        &self.socket
    }

    fn in_time<T>(&self, act: impl FnOnce(&TcpStream) -> io::Result<T>) -> io::Result<T> {
        let Some(deadline) = self.deadline else {
            return act(&self.socket);
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        self.socket.set_read_timeout(Some(left))?;
        self.socket.set_write_timeout(Some(left))?;
        act(&self.socket).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Read for DeadlineStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.in_time(|mut socket| socket.read(buffer))
    }
}

impl Write for DeadlineStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.in_time(|mut socket| socket.write(buffer))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.in_time(|mut socket| socket.write_vectored(parts))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
