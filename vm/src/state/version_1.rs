//! State folders that began as version 1, which had only `version`, `chip` and `cpusvn`.
//!
//! Such a folder does not say under which firmware, owner or ID key it sealed, and it may have
//! sealed under several. So it takes every binding and `--cpusvn`, and has a guest's folder for
//! each. A wrong guess then costs only an unused folder.

use std::path::Path;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::record::{self, Record, Version1};
use super::{Chip, RESTORE, Request};
use crate::binding::Binding;
use crate::durable;

pub const VERSION: &str = "nestedsgx-state 1";
/// Each CPUSVN that the machine has sealed to, in hex, with the current one last.
pub const CPUSVN: &str = "cpusvn";

const GUEST_PREFIX: &str = "guest-";
const NAME_BYTES: usize = 8;

fn guest_folder(binding: &Binding, cpusvn: Option<[u8; 16]>) -> String {
    let digest = Sha256::new_with_prefix(binding.digest())
        .chain_update(cpusvn.as_slice().as_flattened())
        .finalize();
    format!("{GUEST_PREFIX}{}", hex::encode(&digest[..NAME_BYTES]))
}

pub fn is_guest_folder(name: &str) -> bool {
    (name.strip_prefix(GUEST_PREFIX))
        .is_some_and(|digits| hex::decode_to_slice(digits, &mut [0; NAME_BYTES]).is_ok())
}

/// The file `cpusvn` in its plain form. A folder whose runs all gave `--cpusvn` has none.
fn history(directory: &Path, request: &Request) -> Result<Option<String>> {
    if !directory.join(CPUSVN).try_exists()? {
        ensure!(
            request.cpusvn.is_some(),
            "its file `{CPUSVN}` is missing: give --cpusvn if its runs always did, or {RESTORE}"
        );
        return Ok(None);
    }
    let text = super::text(directory, CPUSVN)?;
    let lines: Vec<_> = text.split_whitespace().collect();
    let is_whole = |line: &&str| hex::decode_to_slice(line, &mut [0; 16]).is_ok();
    ensure!(
        !lines.is_empty() && lines.iter().all(is_whole),
        "each line of its `{CPUSVN}` must be 32 hex digits: {RESTORE}"
    );
    Ok(Some(lines.join("\n").to_lowercase() + "\n"))
}

/// Gives the folder a record. `chip` and `cpusvn` stay as they are.
pub fn upgrade(directory: &Path, chip: &Chip, request: &Request) -> Result<()> {
    history(directory, request)?;
    // A record is there if an upgrade was cut short, or if the user has set the version back.
    if !directory.join(record::FILE).try_exists()? {
        let sealed_by = request.sealed_by.map_or_else(request.guess, Ok)?;
        let guests = Vec::new();
        write(directory, chip, Version1 { sealed_by, guests })?;
    }
    super::write_version(directory)
}

/// The run's binding under the firmware that the folder assumes, and the guest's folder for it.
pub fn select(
    directory: &Path,
    chip: &Chip,
    mut assumed: Version1,
    request: &Request,
) -> Result<(Binding, String)> {
    let sealed_by = request.sealed_by.unwrap_or(assumed.sealed_by);
    let binding = request.binding.with_measurement(sealed_by);
    let history = history(directory, request)?;
    // Naming the current CPUSVN is the same as naming none.
    let is_current =
        |it: &_| (history.as_ref()).is_some_and(|all| all.trim().ends_with(&hex::encode(it)));
    let name = guest_folder(&binding, request.cpusvn.filter(|it| !is_current(it)));
    let guest = directory.join(&name);
    let is_first_run = !assumed.guests.contains(&name);
    if is_first_run {
        durable::create_folder(&guest)?;
        (request.notify)(&first_run_notice(directory, &binding, request));
        assumed.guests.push(name.clone());
    }
    if let (Some(history), true) = (history, guest.is_dir()) {
        durable::read_or_create(&guest, CPUSVN, history.as_bytes())?;
    }
    if is_first_run || sealed_by != assumed.sealed_by {
        write(
            directory,
            chip,
            Version1 {
                sealed_by,
                ..assumed
            },
        )?;
    }
    Ok((binding, name))
}

fn write(directory: &Path, chip: &Chip, assumed: Version1) -> Result<()> {
    let record = Record {
        bindings: Vec::new(),
        version_1: Some(assumed),
    };
    record.write(directory, chip)
}

fn first_run_notice(directory: &Path, binding: &Binding, request: &Request) -> String {
    let mut notice = format!(
        "{} began as a state folder of version 1, which records no owner, ID key or firmware; its \
         data opens with the --policy and --id-block that it was sealed under",
        directory.display()
    );
    if let (Some(measurement), None) = (binding.measurement(), request.sealed_by) {
        notice += &format!(
            ", if its firmware was {} (--sealed-by names another)",
            hex::encode(measurement)
        );
    }
    notice
}
