//! Sending a set of CRIU's images.

use anyhow::Result;
use nestedsgx_migrate_core::criu::PIECE;
use nestedsgx_migrate_core::images::Set;

use crate::link::Link;
use crate::message::Request;

const MAX_PIECES: usize = 1024;

/// Small pieces share a request, because each round trip adds to the pause.
pub struct ImageSender<'a, 'route> {
    link: &'a mut Link<'route>,
    set: Set,
    pieces: Vec<(String, u64, usize)>,
    body: Vec<u8>,
    /// The bytes that it has been given.
    pub bytes: u64,
}

impl<'a, 'route> ImageSender<'a, 'route> {
    pub fn new(link: &'a mut Link<'route>, set: Set) -> Self {
        Self {
            link,
            set,
            pieces: Vec::new(),
            body: Vec::new(),
            bytes: 0,
        }
    }

    pub fn add(&mut self, name: &str, offset: u64, piece: &[u8]) -> Result<()> {
        self.pieces.push((name.into(), offset, piece.len()));
        self.body.extend_from_slice(piece);
        self.bytes += piece.len() as u64;
        if self.body.len() >= PIECE || self.pieces.len() == MAX_PIECES {
            self.flush()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let (set, pieces) = (self.set, std::mem::take(&mut self.pieces));
        self.link
            .tell(&Request::Images { set, pieces }, &self.body)?;
        self.body.clear();
        Ok(())
    }
}
