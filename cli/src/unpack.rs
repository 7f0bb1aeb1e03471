//! `cargo install` copies one file. So that file carries `lib/nestedsgx` as a gzipped tar archive,
//! and puts it where `make install` would have.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};

/// Holds the ID of the archive that a folder came from.
const STAMP: &str = "bundle";

const KEEP_FIRMWARE: &str = include_str!("../../packaging/keep-firmware.sh");

fn keep_firmware(directory: &Path) -> Result<()> {
    let mut shell = Command::new("sh");
    shell.args(["-c", KEEP_FIRMWARE]).env("LIBRARY", directory);
    let status = shell.status().context("cannot run sh")?;
    ensure!(status.success(), "cannot keep the present firmware");
    Ok(())
}

fn extract(archive: &[u8], folder: &Path) -> Result<()> {
    let mut tar = Command::new("tar")
        .args(["-xzf", "-", "--no-same-owner", "--same-permissions"])
        .current_dir(folder)
        .stdin(Stdio::piped())
        .spawn()
        .context("cannot run tar")?;
    let written = tar.stdin.take().map(|mut input| input.write_all(archive));
    let status = tar.wait()?;
    ensure!(status.success(), "tar failed: {status}");
    Ok(written.unwrap_or(Ok(()))?)
}

/// Makes `directory` hold the archive, unless it already does. It replaces only its own work.
pub fn unpack(archive: &[u8], id: &str, directory: &Path) -> Result<()> {
    let stamp = directory.join(STAMP);
    let is_current = || fs::read_to_string(&stamp).is_ok_and(|found| found == id);
    if is_current() {
        return Ok(());
    }
    let parent = directory.parent().context("it has no parent")?;
    fs::create_dir_all(parent)?;
    let lock = File::open(parent)?;
    flock(&lock, FlockOperation::LockExclusive)?;
    if is_current() {
        return Ok(());
    }
    ensure!(
        stamp.exists() || !directory.exists(),
        "another installation is there, and will be used: move it away to get this command's own"
    );
    // These get deleted, so no user may pick such a name for a copy of the old firmware.
    let [new, old] = ["new", "old"].map(|age| parent.join(format!(".nestedsgx-bundle.{age}")));
    for leftover in [&new, &old].into_iter().filter(|folder| folder.exists()) {
        fs::remove_dir_all(leftover)?;
    }
    fs::create_dir(&new).context("run `nestedsgx doctor` once as the user who installed it")?;
    extract(archive, &new)?;
    fs::write(new.join(STAMP), id)?;
    let replaces = directory.exists();
    if replaces {
        keep_firmware(directory)?;
        fs::rename(directory, &old)?;
    }
    fs::rename(&new, directory)?;
    if replaces {
        fs::remove_dir_all(&old)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(name: &str) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), name).unwrap();
        let mut tar = Command::new("tar");
        tar.args(["-czf", "-", "."]).current_dir(&folder);
        tar.output().unwrap().stdout
    }

    #[test]
    fn commands_that_race_unpack_once_and_an_upgrade_replaces_it_all() {
        let prefix = tempfile::tempdir().unwrap();
        let (directory, first) = (prefix.path().join("lib/nestedsgx"), archive("first"));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    unpack(&first, "1", &directory).unwrap();
                    assert_eq!(fs::read(directory.join("first")).unwrap(), b"first");
                });
            }
        });
        unpack(b"never read", "1", &directory).unwrap();
        assert!(unpack(b"damaged", "2", &directory).is_err());
        assert!(directory.join("first").exists());
        unpack(&archive("second"), "2", &directory).unwrap();
        assert!(directory.join("second").exists() && !directory.join("first").exists());
        assert_eq!(fs::read_dir(prefix.path().join("lib")).unwrap().count(), 1);
    }

    #[test]
    fn an_upgrade_keeps_the_firmware_that_it_replaces() {
        let prefix = tempfile::tempdir().unwrap();
        let directory = prefix.path().join("nestedsgx");
        unpack(&archive("svsm.igvm"), "1", &directory).unwrap();
        unpack(&archive("second"), "2", &directory).unwrap();
        let kept = nestedsgx_vm::kept_firmware::replaced(&directory).unwrap();
        assert_eq!(fs::read(kept.unwrap()).unwrap(), b"svsm.igvm");
    }

    #[test]
    fn another_installation_is_left_alone() {
        let prefix = tempfile::tempdir().unwrap();
        let directory = prefix.path().join("nestedsgx");
        fs::create_dir(&directory).unwrap();
        let refusal = unpack(&archive("ours"), "1", &directory).unwrap_err();
        assert!(refusal.to_string().contains("another installation"));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

        let kept = directory.with_extension("old");
        fs::rename(&directory, &kept).unwrap();
        unpack(&archive("ours"), "1", &directory).unwrap();
        assert!(kept.exists());
    }
}
