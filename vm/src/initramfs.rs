//! The guest's initramfs: init, and the modules that this machine needs.

use std::io::{Cursor, Read, read_to_string};
use std::path::Path;

use anyhow::Result;
use cpio::NewcBuilder;
use nestedsgx_init::{BOOT_FILE, Boot};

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
pub fn build(
    installation: &Installation,
    machine: &Machine,
    for_snapshot: bool,
) -> Result<Vec<u8>> {
    let mut boot = Boot {
        waits_for_snapshot: for_snapshot,
        ..Boot::default()
    };
    let mut entries = vec![entry("init", installation.open(INIT)?)?];
    let list = read_to_string(installation.open(MODULE_LIST)?)?;
    for (group, path) in list.lines().filter_map(|line| line.split_once(' ')) {
        let is_needed = match group {
            "network" => for_snapshot || !machine.published.is_empty() || machine.network.is_some(),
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
            match &*name {
                // It copies its key from the secrets page.
                "sev-guest.ko" => boot.late_modules.push(name.into()),
                _ => boot.modules.push(name.into()),
            }
        }
    }
    if machine.has_firmware {
        entries.push(entry(DRIVER.name, installation.open(DRIVER)?)?);
        boot.late_modules.push(DRIVER.name.into());
    }
    entries.push(entry(BOOT_FILE, &serde_json::to_vec(&boot)?[..])?);
    Ok(cpio::write_cpio(entries.into_iter(), Vec::new())?)
}
