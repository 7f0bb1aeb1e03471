//! Writes private files so that a crash leaves the old content or the new, and never a part.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

fn temporary(directory: &Path, content: &[u8]) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Makes a folder that only its user can read, and any that are missing above it.
pub fn create_folder(directory: &Path) -> Result<()> {
    let mut builder = DirBuilder::new();
    let made = builder.recursive(true).mode(0o700).create(directory);
    made.with_context(|| format!("cannot make {}", directory.display()))
}

/// Waits for the folder's lock, which ends when the result is dropped.
pub fn lock(directory: &Path) -> Result<File> {
    let folder = File::open(directory)?;
    rustix::fs::flock(&folder, rustix::fs::FlockOperation::LockExclusive)?;
    Ok(folder)
}

/// Writes a file, in place of any that has its name.
pub fn replace(directory: &Path, name: &str, content: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        temporary(directory, content)?.persist(directory.join(name))?;
        Ok(File::open(directory)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", directory.join(name).display()))
}

/// Reads a file, which is made first if it is absent. Callers that race get the same bytes.
pub fn read_or_create(directory: &Path, name: &str, initial: &[u8]) -> Result<Vec<u8>> {
    let path = directory.join(name);
    if !path.try_exists()? {
        match temporary(directory, initial)?.persist_noclobber(&path) {
            Err(race) if race.error.kind() != ErrorKind::AlreadyExists => Err(race.error)?,
            _ => File::open(directory)?.sync_all()?,
        }
    }
    fs::read(path).with_context(|| format!("cannot read `{name}`"))
}
