//! The CPUSVN that the host gives the firmware at each launch.
//!
//! The guest's state folder keeps it in `cpusvn`, in hex, one line for each value that it has had.
//! The last line is in force. The others name the versions to which older data may be sealed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nestedsgx_amd_sp::Settings;

use crate::{Machine, SimOption, durable, state};

type CpuSvn = [u8; 16];

const FILE: &str = "cpusvn";
/// The bytes that tell machines apart. They are drawn once for each chip.
pub(crate) const LABEL: std::ops::Range<usize> = 12..16;

/// Gives the machine the CPUSVN that it keeps, or else its latest, unless the user has `given` one.
pub fn choose(machine: &mut Machine, given: Option<CpuSvn>, notify: impl Fn(&str)) -> Result<()> {
    let mut latest = latest(&machine.sim_options)?;
    latest[LABEL].copy_from_slice(&state::new_chip()?[LABEL]);
    let cpusvn = match (given, &machine.guest_state) {
        (Some(given), _) => given,
        (None, None) => latest,
        (None, Some(directory)) => kept(directory, latest, machine.keys.advance_cpusvn)
            .with_context(|| format!("cannot use {}", directory.join(FILE).display()))?,
    };
    latest[LABEL].copy_from_slice(&cpusvn[LABEL]);
    let text = hex::encode(cpusvn);
    if is_beyond(&cpusvn, &latest) {
        notify(&format!(
            "the CPUSVN, {text}, is beyond this machine's, {}, so enclaves can neither seal \
             nor be quoted: go back to the later TCB or firmware, or give --cpusvn",
            hex::encode(latest)
        ));
    }
    if given.is_none() {
        machine.firmware_files.push((FILE, text.into()));
    }
    Ok(())
}

/// The committed TCB and the ID block's `GUEST_SVN`.
fn latest(options: &[SimOption]) -> Result<CpuSvn> {
    let settings = Settings::parse(|name| {
        let option = options.iter().rfind(|option| option.name == name);
        let any_chip = || (name == "chip").then(|| vec![0; 32]);
        option.map(|option| option.value.clone()).or_else(any_chip)
    })?;
    let mut cpusvn = CpuSvn::default();
    cpusvn[..8].copy_from_slice(&settings.committed_tcb.to_bytes());
    if let Some(id_block) = settings.id_block {
        cpusvn[8..12].copy_from_slice(&id_block[0x54..0x58]);
    }
    Ok(cpusvn)
}

pub(crate) fn is_beyond(cpusvn: &CpuSvn, limit: &CpuSvn) -> bool {
    let guest_svn = |cpusvn: &CpuSvn| (u128::from_le_bytes(*cpusvn) >> 64) as u32;
    (0..8).any(|i| cpusvn[i] > limit[i]) || guest_svn(cpusvn) > guest_svn(limit)
}

fn kept(directory: &Path, mut latest: CpuSvn, advance: bool) -> Result<CpuSvn> {
    let line = format!("{}\n", hex::encode(latest));
    let history = String::from_utf8(durable::read_or_create(directory, FILE, line.as_bytes())?)?;
    let history = history.trim_start_matches('\u{feff}').trim();
    let mut current = CpuSvn::default();
    let last = history.lines().last().unwrap_or_default();
    hex::decode_to_slice(last.trim(), &mut current)
        .context("its last line must be 32 hex digits: restore it from a backup")?;
    latest[LABEL].copy_from_slice(&current[LABEL]);
    if !advance || current == latest {
        return Ok(current);
    }
    ensure!(
        !is_beyond(&current, &latest),
        "--advance-cpusvn would go back from {} to {}; --cpusvn sets one for a single launch",
        hex::encode(current),
        hex::encode(latest)
    );
    let history = format!("{history}\n{}\n", hex::encode(latest));
    durable::replace(directory, FILE, history.as_bytes())?;
    Ok(latest)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const OLD: CpuSvn = [4, 0, 0, 0, 0, 0, 24, 219, 0, 0, 0, 0, 0, 0, 0, 0];

    fn updated() -> CpuSvn {
        latest(&["tcb=4.0.25.219".parse().unwrap()]).unwrap()
    }

    #[test]
    fn the_kept_cpusvn_moves_only_when_told_and_only_forwards() {
        let state = tempfile::tempdir().unwrap();
        let launch = |latest, advance| kept(state.path(), latest, advance);
        assert_eq!(launch(latest(&[]).unwrap(), false).unwrap(), OLD);
        assert_eq!(launch(updated(), false).unwrap(), OLD);
        let mut relabelled = updated();
        relabelled[15] = 1;
        assert_eq!(launch(relabelled, true).unwrap(), updated());
        assert_eq!(launch(updated(), true).unwrap(), updated());
        assert_eq!(launch(OLD, false).unwrap(), updated());
        let refusal = launch(OLD, true).unwrap_err().to_string();
        assert!(refusal.contains("would go back"), "{refusal}");
        assert_eq!(
            fs::read_to_string(state.path().join(FILE)).unwrap(),
            "04000000000018db0000000000000000\n04000000000019db0000000000000000\n"
        );
    }

    #[test]
    fn an_edited_file_opens_and_a_damaged_one_is_refused_and_kept() {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join(FILE);
        fs::write(&path, "\u{feff}04000000000018DB0000000000000000\r\n\r\n").unwrap();
        assert_eq!(kept(state.path(), updated(), false).unwrap(), OLD);
        for damaged in ["", "0400"] {
            fs::write(&path, damaged).unwrap();
            assert!(kept(state.path(), updated(), true).is_err());
            assert_eq!(fs::read_to_string(&path).unwrap(), damaged);
        }
    }
}
