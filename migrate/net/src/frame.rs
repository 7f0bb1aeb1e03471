//! Frames: two lengths (32 bits, big-endian), then JSON, then raw bytes. Backups store them too.

use std::fmt;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_PART: usize = 4 << 20;
const TOO_LARGE: &str = "a message is too large";

/// A failure that a new connection may cure.
#[derive(Debug)]
pub struct Broken(pub io::Error);

impl fmt::Display for Broken {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            io::ErrorKind::UnexpectedEof => write!(out, "the peer closed the connection"),
            io::ErrorKind::WouldBlock => write!(out, "the peer does not answer"),
            io::ErrorKind::InvalidData => write!(out, "TLS failed: {}", self.0),
            _ => self.0.fmt(out),
        }
    }
}

impl std::error::Error for Broken {}

/// Writes a frame, and returns the number of bytes written.
pub fn send(stream: &mut impl Write, head: &impl Serialize, body: &[u8]) -> Result<usize> {
    let head = serde_json::to_vec(head)?;
    ensure!(head.len().max(body.len()) <= MAX_PART, TOO_LARGE);
    let lengths = [head.len(), body.len()].map(|length| (length as u32).to_be_bytes());
    // A small frame leaves in one piece, and a large body is not copied.
    let (first, rest) = body.split_at(body.len().min(1 << 16));
    let start = [lengths.as_flattened(), &head, first].concat();
    for piece in [&start, rest] {
        stream.write_all(piece).map_err(Broken)?;
    }
    stream.flush().map_err(Broken)?;
    Ok(start.len() + rest.len())
}

/// Reads a frame.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> Result<(T, Vec<u8>)> {
    let mut lengths = [[0; 4]; 2];
    let start = stream.read_exact(lengths.as_flattened_mut());
    start.map_err(Broken)?;
    let [head, body] = lengths.map(|length| {
        let length = u32::from_be_bytes(length) as usize;
        (length <= MAX_PART).then(|| vec![0; length])
    });
    let (mut head, mut body) = head.zip(body).context(TOO_LARGE)?;
    stream.read_exact(&mut head).map_err(Broken)?;
    stream.read_exact(&mut body).map_err(Broken)?;
    let head = serde_json::from_slice(&head).context("the peer's message is not one of ours")?;
    Ok((head, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cut_frame_is_worth_a_new_connection() {
        let mut frame = Vec::new();
        send(&mut frame, &7, b"body").unwrap();
        assert_eq!(frame, b"\0\0\0\x01\0\0\0\x047body");
        assert_eq!(receive::<u8>(&mut &frame[..]).unwrap(), (7, b"body".into()));
        for length in 0..frame.len() {
            let error = receive::<u8>(&mut &frame[..length]).unwrap_err();
            assert!(error.is::<Broken>());
        }
        let error = receive::<u8>(&mut &[0xff; 8][..]).unwrap_err();
        assert_eq!(error.to_string(), "a message is too large");
    }
}
