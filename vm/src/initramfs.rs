//! The guest's initramfs: init, the modules that this machine needs, and the job.

use std::io::{Cursor, Read, read_to_string};
use std::path::Path;

use anyhow::Result;
use cpio::NewcBuilder;
use nestedsgx_init::{JOB_FILE, Job};

use crate::installation::{DRIVER, INIT, MODULE_LIST, part};
use crate::{Installation, Machine};

fn entry(name: &str, mut source: impl Read) -> Result<(NewcBuilder, Cursor<Vec<u8>>)> {
    const EXECUTABLE_FILE: u32 = 0o100_700;
    let mut content = Vec::new();
    source.read_to_end(&mut content)?;
    Ok((
        NewcBuilder::new(name).mode(EXECUTABLE_FILE),
        Cursor::new(content),
    ))
}

/// Builds the archive. It is not compressed, because an emulated CPU is slow to unpack.
pub fn build(installation: &Installation, machine: &Machine, job: &mut Job) -> Result<Vec<u8>> {
    let mut entries = vec![entry("init", installation.open(INIT)?)?];
    let list = read_to_string(installation.open(MODULE_LIST)?)?;
    for (group, path) in list.lines().filter_map(|line| line.split_once(' ')) {
        let is_needed = match group {
            "network" => job.is_published || job.card.is_some(),
            "snp" => machine.has_firmware,
            _ => true,
        };
        if is_needed {
            let file = installation.open(part("module", &format!("modules/{path}")))?;
            let name = Path::new(path)
                .file_name()
                .unwrap_or_default()
                .to_string_lossy();
            entries.push(entry(&name, file)?);
            job.modules.push(name.into());
        }
    }
    if machine.has_firmware {
        entries.push(entry(DRIVER.name, installation.open(DRIVER)?)?);
        job.modules.push(DRIVER.name.into());
    }
    entries.push(entry(JOB_FILE, &serde_json::to_vec(job)?[..])?);
    Ok(cpio::write_cpio(entries.into_iter(), Vec::new())?)
}
