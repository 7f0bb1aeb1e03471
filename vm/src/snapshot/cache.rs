//! The folder of snapshots, which keeps those that were used last.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};

const MOST_BYTES: u64 = 2 << 30;

pub struct Cache {
    folder: PathBuf,
    most_bytes: u64,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let home = dirs::cache_dir().filter(|it| it.is_absolute());
        let folder = (home.context("there is no home folder")?).join("nestedsgx/snapshots");
        (DirBuilder::new().recursive(true).mode(0o700)).create(&folder)?;
        Ok(Self {
            folder,
            most_bytes: MOST_BYTES,
        })
    }

    pub fn find(&self, name: &str) -> Result<File> {
        let file = File::open(self.folder.join(name))?;
        // A cache that is read-only still serves.
        let _ = file.set_modified(SystemTime::now());
        Ok(file)
    }

    /// A file without a name, so that nothing is left of it if we are killed.
    pub fn create(&self) -> Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(&self.folder, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Gives a file from [`Self::create`] its name, and removes the oldest that no longer fit.
    pub fn keep(&self, file: &File, name: &str) -> Result<()> {
        let (from, to) = (
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            self.folder.join(name),
        );
        // A file that is there is damaged, or another run's equal of ours.
        let _ = fs::remove_file(&to);
        linkat(CWD, from, CWD, &to, AtFlags::SYMLINK_FOLLOW)?;

        let mut files: Vec<_> = (fs::read_dir(&self.folder)?.flatten())
            .filter_map(|entry| {
                let file = entry.metadata().ok()?;
                Some((file.modified().ok()?, file.len(), entry.path()))
            })
            .collect();
        files.sort();
        let mut total = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            total += bytes;
            if total > self.most_bytes && path != to {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_snapshot_that_was_used_longest_ago_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache {
            folder: folder.path().into(),
            most_bytes: 25,
        };
        let add = |name: &str, age: u64| {
            let file = cache.create().unwrap();
            file.set_len(10).unwrap();
            (file.set_modified(SystemTime::now() - Duration::from_secs(age))).unwrap();
            cache.keep(&file, name).unwrap();
        };
        add("first", 30);
        add("second", 20);
        cache.find("first").unwrap();
        add("third", 10);
        let is_kept = ["first", "second", "third"].map(|name| cache.find(name).is_ok());
        assert_eq!(is_kept, [true, false, true]);
    }
}
