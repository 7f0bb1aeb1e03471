//! The folder behind `--state`: `version`, and `chip` with the simulated chip's 32 secret bytes.

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::rand::{GetRandomFlags, getrandom};

const VERSION: &str = "nestedsgx-state 1";

pub type Chip = [u8; 32];

pub fn new_chip() -> Result<Chip> {
    let mut chip = Chip::default();
    // Linux fills a request of up to 256 bytes completely.
    getrandom(&mut chip, GetRandomFlags::empty())?;
    Ok(chip)
}

/// Reads a file, which is made first if it is absent. Runs that race get the same bytes.
pub fn read_or_create(directory: &Path, name: &str, initial: &[u8]) -> Result<Vec<u8>> {
    let path = directory.join(name);
    if !path.try_exists()? {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(initial)?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(race) if race.error.kind() != ErrorKind::AlreadyExists => Err(race.error)?,
            _ => fs::File::open(directory)?.sync_all()?,
        }
    }
    fs::read(path).with_context(|| format!("cannot read `{name}`"))
}

/// The chip that `directory` keeps. A new or empty folder gets a new one.
pub fn chip(directory: &Path) -> Result<Chip> {
    let load = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let version = read_or_create(directory, "version", format!("{VERSION}\n").as_bytes())?;
        let version = String::from_utf8_lossy(&version);
        let version = version.trim_start_matches('\u{feff}').trim();
        ensure!(
            version == VERSION,
            "its `version` says {version:.40?}, not {VERSION:?}: use the release that made it, or another folder"
        );
        Chip::try_from(read_or_create(directory, "chip", &new_chip()?)?).map_err(|chip| {
            anyhow!(
                "its `chip` has {} bytes, not 32: restore it from a backup, or use another folder",
                chip.len()
            )
        })
    };
    load().with_context(|| format!("cannot use {} for --state", directory.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_folder_keeps_one_private_chip_even_when_runs_race() {
        let top = tempfile::tempdir().unwrap();
        let state = top.path().join("new/state");
        let chips = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| chip(&state).unwrap()))
                .map(|run| run.join().unwrap())
        });
        assert_eq!(chips, [chip(&state).unwrap(); 8]);
        assert_ne!(chips[0], chip(&top.path().join("other")).unwrap());
        assert_eq!(
            fs::metadata(state.join("chip"))
                .unwrap()
                .permissions()
                .mode()
                & 0o077,
            0
        );
        assert_eq!(fs::read_dir(&state).unwrap().count(), 2);
    }

    #[test]
    fn version_1_opens() {
        let state = tempfile::tempdir().unwrap();
        fs::write(
            state.path().join("version"),
            "\u{feff}nestedsgx-state 1\r\n",
        )
        .unwrap();
        fs::write(state.path().join("chip"), [7; 32]).unwrap();
        assert_eq!(chip(state.path()).unwrap(), [7; 32]);
    }

    #[test]
    fn a_damaged_or_later_state_is_refused_and_kept() {
        for (name, content, cause) in [
            ("chip", "short", "5 bytes"),
            ("version", "nestedsgx-state 2", "state 2"),
        ] {
            let state = tempfile::tempdir().unwrap();
            fs::write(state.path().join(name), content).unwrap();
            let message = format!("{:#}", chip(state.path()).unwrap_err());
            assert!(message.contains(cause), "{message}");
            assert_eq!(
                fs::read_to_string(state.path().join(name)).unwrap(),
                content
            );
        }
    }
}
