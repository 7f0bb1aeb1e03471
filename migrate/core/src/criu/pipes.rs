//! Reading a dump's images as CRIU writes them.
//!
//! A program's memory goes into `pages-1.img`, `pages-2.img` and so on. Those are FIFOs here, so
//! CRIU waits for us, and the memory is never copied whole. The other images are small files.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

use super::Sink;

/// The most bytes in one piece of an image.
pub const PIECE: usize = 1 << 20;
/// For processes that begin between the survey and the dump.
const SPARE_PIPES: usize = 8;
/// Each takes a descriptor. CRIU writes any further images of pages to files.
const MAX_PIPES: usize = 512;
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

struct Pipe {
    name: String,
    file: File,
    offset: u64,
}

fn open_without_writer(path: &Path) -> std::io::Result<File> {
    (File::options().read(true).custom_flags(libc::O_NONBLOCK)).open(path)
}

pub struct Pipes {
    folder: PathBuf,
    /// Those that CRIU has not closed.
    open: Vec<Pipe>,
    /// The names of those that it has.
    done: Vec<String>,
    buffer: Vec<u8>,
}

impl Pipes {
    pub fn make(folder: &Path, count: usize) -> Result<Self> {
        let make = |number| {
            let name = format!("pages-{number}.img");
            mkfifoat(CWD, folder.join(&name), Mode::RUSR | Mode::WUSR)?;
            let file = open_without_writer(&folder.join(&name))?;
            // A smaller pipe is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(&file, PIECE);
            Ok(Pipe {
                name,
                file,
                offset: 0,
            })
        };
        let numbers = 1..=MAX_PIPES.min(count + SPARE_PIPES);
        Ok(Self {
            folder: folder.into(),
            open: numbers.map(make).collect::<Result<_>>()?,
            done: Vec::new(),
            buffer: vec![0; PIECE],
        })
    }

    /// Waits a moment, and passes on what one pipe has. Returns whether any had something.
    pub fn pass_on(&mut self, sink: Sink) -> Result<bool> {
        let waiting = self
            .open
            .iter()
            .map(|pipe| PollFd::new(&pipe.file, PollFlags::IN));
        let mut waiting: Vec<_> = waiting.collect();
        rustix::io::retry_on_intr(|| poll(&mut waiting, Some(&TICK)))?;
        let Some(index) = waiting.iter().position(|it| !it.revents().is_empty()) else {
            return Ok(false);
        };
        let pipe = &mut self.open[index];
        let length = match pipe.file.read(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            length => length?,
        };
        sink(&pipe.name, pipe.offset, &self.buffer[..length])?;
        pipe.offset += length as u64;
        if length == 0 {
            self.done.push(self.open.remove(index).name);
        }
        Ok(true)
    }

    /// Passes on the other images, once the dump is whole. It leaves an empty file for each pipe,
    /// because the next dump opens them.
    pub fn finish(mut self, sink: Sink) -> Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if !entry.file_type()?.is_file() {
                continue;
            }
            let name = entry.file_name().to_string_lossy().into_owned();
            let (mut file, mut offset) = (File::open(entry.path())?, 0);
            loop {
                let length = file.read(&mut self.buffer)?;
                if length > 0 || offset == 0 {
                    sink(&name, offset, &self.buffer[..length])?;
                }
                if length == 0 {
                    break;
                }
                offset += length as u64;
            }
        }
        for name in self
            .done
            .iter()
            .chain(self.open.iter().map(|pipe| &pipe.name))
        {
            fs::remove_file(self.folder.join(name))?;
            File::create(self.folder.join(name))?;
        }
        Ok(())
    }
}

/// Fails a dump that waits for a reader that has gone, in any set of images under `journal`.
pub fn unblock(journal: &Path) {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    for image in entries(journal).flat_map(|set| entries(&set.path())) {
        if image.file_type().is_ok_and(|kind| kind.is_fifo()) {
            drop(open_without_writer(&image.path()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn images_come_whole_through_pipes_and_files_and_no_page_stays() {
        let folder = tempfile::tempdir().unwrap();
        let large: Vec<u8> = (0..3 * PIECE + 5).map(|at| (at % 251) as u8).collect();
        let images = BTreeMap::from([
            ("pages-1.img".to_owned(), large.clone()),
            ("pages-2.img".into(), Vec::new()),
            ("pages-99.img".into(), large),
            ("empty.img".into(), Vec::new()),
        ]);
        let mut pipes = Pipes::make(folder.path(), 1).unwrap();
        let mut received = BTreeMap::<String, Vec<u8>>::new();
        let mut sink = |name: &str, offset, piece: &[u8]| {
            let image = received.entry(name.into()).or_default();
            assert_eq!(image.len() as u64, offset);
            image.extend(piece);
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            let write = |(name, bytes): (&String, &Vec<u8>)| {
                fs::write(folder.path().join(name), bytes).unwrap()
            };
            let images = &images;
            let criu = scope.spawn(move || images.iter().for_each(write));
            while !criu.is_finished() | pipes.pass_on(&mut sink).unwrap() {}
        });
        pipes.finish(&mut sink).unwrap();
        assert!(received == images);
        assert_eq!(fs::read(folder.path().join("pages-1.img")).unwrap(), b"");
    }
}
