//! Saves what the program has left in system folders, which are in the guest's memory.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::filesystems::Layers;

/// Each file under `top` and each empty folder, by its path from there.
fn leaves(top: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let (mut leaves, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(top.join(&folder))? {
            let entry = entry?;
            let (path, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
            if metadata.is_dir() && fs::read_dir(entry.path())?.next().is_some() {
                folders.push(path);
            } else {
                leaves.push((path, metadata));
            }
        }
    }
    Ok(leaves)
}

fn version(file: &Metadata) -> (i64, i64) {
    (file.ctime(), file.ctime_nsec())
}

/// Copies a file and keeps its holes, which may be far larger than the host's disk.
fn copy(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    let (source, mut target) = (File::open(from)?, File::create_new(to)?);
    let mut end = 0;
    loop {
        let start = match seek(&source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = seek(&source, SeekFrom::Hole(start))?;
        seek(&source, SeekFrom::Start(start))?;
        seek(&target, SeekFrom::Start(start))?;
        io::copy(&mut (&source).take(end - start), &mut target)?;
    }
    target.set_len(metadata.len())?;
    target.set_modified(metadata.modified()?)?;
    // On the host, a set-user-ID file would act as the user.
    target.set_permissions(Permissions::from_mode(metadata.mode() & 0o777))
}

fn save_one(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    if metadata.is_dir() {
        fs::create_dir(to)
    } else if metadata.is_symlink() {
        symlink(fs::read_link(from)?, to)
    } else {
        copy(from, to, metadata)
    }
}

/// The changes that init itself has made.
pub struct Baseline(HashMap<PathBuf, (i64, i64)>);

impl Baseline {
    pub fn take(layers: &Layers) -> io::Result<Self> {
        let leaves = leaves(&layers.changes())?.into_iter();
        Ok(Self(leaves.map(|it| (it.0, version(&it.1))).collect()))
    }

    /// Copies every later change to the host, and gives their paths.
    pub fn save_changes(&self, layers: &Layers) -> Result<Vec<PathBuf>> {
        let (changes, mut saved) = (layers.changes(), Vec::new());
        for (path, metadata) in leaves(&changes).context("cannot list the changed files")? {
            let is_left = match self.0.get(&path) {
                old if metadata.is_dir() => old.is_none() && !layers.host().join(&path).is_dir(),
                // Sockets, FIFOs and the marks of deleted files hold no data.
                _ if !metadata.is_file() && !metadata.is_symlink() => false,
                old => old != Some(&version(&metadata)),
            };
            if is_left {
                let shown = Path::new("/").join(&path);
                save_one(&changes.join(&path), &layers.saved().join(&path), &metadata)
                    .with_context(|| format!("cannot save {shown:?}, which the program left"))?;
                saved.push(shown);
            }
        }
        saved.sort();
        Ok(saved)
    }
}
