//! Sending CRIU's images.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::Result;

use crate::link::Link;
use crate::message::Request;

const CHUNK: usize = 1 << 20;
const MAX_PIECES: usize = 1024;

pub fn size(folder: &Path) -> Result<u64> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.metadata()?.len()))
        .sum()
}

/// Small files share a request, because each round trip adds to the pause.
pub fn send(folder: &Path, link: &mut Link, go_on: impl Fn() -> Result<()>) -> Result<()> {
    let (mut pieces, mut body) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let (file, mut offset) = (File::open(entry.path())?, 0);
        loop {
            let room = CHUNK - body.len();
            let length = (&file).take(room as u64).read_to_end(&mut body)?;
            pieces.push((name.clone(), offset, length));
            offset += length as u64;
            if length == room || pieces.len() == MAX_PIECES {
                go_on()?;
                link.tell(&Request::Images(std::mem::take(&mut pieces)), &body)?;
                body.clear();
            }
            if length < room {
                break;
            }
        }
    }
    link.tell(&Request::Images(pieces), &body)
}
