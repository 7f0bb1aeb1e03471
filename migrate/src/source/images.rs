//! CRIU's images, and our addition to them.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use crate::driver::Enclave;
use crate::link::Link;
use crate::message::Request;
use crate::tree::Survey;

const CHUNK: usize = 1 << 20;
const MAX_PIECES: usize = 1024;

/// Writes the file that tells our plugin which enclave goes where.
pub fn write_layout(folder: &Path, survey: &Survey, members: &[Enclave]) -> Result<()> {
    let ids = members.iter().map(|member| Ok(member.info()?.id));
    let ids: Vec<u64> = ids.collect::<Result<_>>()?;
    let enclaves = survey.enclaves.keys().map(|&id| (0, 0, id));
    let mappings = survey
        .mappings
        .iter()
        .map(|at| (at.pid, at.address, at.enclave));
    let mut text = String::new();
    for (pid, address, id) in enclaves.chain(mappings) {
        let number = ids.iter().position(|&member| member == id);
        let number = number.context("the program made an enclave meanwhile: try again")?;
        writeln!(text, "{pid} {address} {id} {number}")?;
    }
    Ok(fs::write(folder.join("nestedsgx-layout"), text)?)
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
