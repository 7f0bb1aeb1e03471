//! The guest's record locks (`fcntl`), held as locks of the host.
//!
//! Each owner in the guest has a descriptor of its own for each file that it locks, and holds its
//! locks as that descriptor's. So the host's kernel settles every conflict.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use fuse_backend_rs::api::filesystem::FileLock;
use rustix::fs::{MemfdFlags, OFlags, fcntl_getfl, memfd_create, readlink};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use crate::nodes::{path_of, reopen};

/// How FUSE says "to the end of the file".
const END: u64 = i64::MAX as u64;
const UNLOCK: u32 = libc::F_UNLCK as u32;
const WHOLE_FILE: FileLock = FileLock {
    start: 0,
    end: END,
    lock_type: libc::F_WRLCK as u32,
    pid: 0,
};

fn control(fd: impl AsFd, command: i32, lock: FileLock) -> Result<FileLock> {
    if lock.start > lock.end || lock.end > END {
        return Err(Errno::INVAL);
    }
    let mut range = libc::flock {
        l_type: lock.lock_type as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start as i64,
        l_len: match lock.end {
            END => 0,
            end => (end - lock.start + 1) as i64,
        },
        l_pid: 0,
    };
    // SAFETY: both of the commands that this file uses take a `flock`.
    if unsafe { libc::fcntl(fd.as_fd().as_raw_fd(), command, &raw mut range) } != 0 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    Ok(FileLock {
        start: range.l_start as u64,
        end: match range.l_len {
            0 => END,
            length => (range.l_start + (length - 1)) as u64,
        },
        lock_type: range.l_type as u32,
        pid: 0,
    })
}

/// A descriptor with locks of its own, and with as much access as the host allows.
fn for_locking(file: BorrowedFd) -> Result<OwnedFd> {
    reopen(file, OFlags::RDWR)
        .or_else(|_| reopen(file, fcntl_getfl(file)? & OFlags::RWMODE))
        // The file's mode has changed since it was opened.
        .or_else(|_| fcntl_dupfd_cloexec(file, 0))
}

struct Holder {
    fd: OwnedFd,
    pid: u32,
    /// The handle through which it first locked.
    handle: u64,
}

/// A file that this machine has to itself while any of its processes locks it.
///
/// SQLite's `-shm` file is memory that all users of a database map. The guest's mapping is a copy
/// of the host's, so users on both sides would corrupt the database. This makes them take turns.
struct Claim {
    _whole_file: OwnedFd,
    /// Where the guest's processes have their locks meanwhile.
    stand_in: OwnedFd,
}

impl Claim {
    fn take(file: BorrowedFd) -> Result<Option<Self>> {
        if !readlink(path_of(file), [])?.to_bytes().ends_with(b"-shm") {
            return Ok(None);
        }
        let Ok(whole_file) = reopen(file, OFlags::RDWR) else {
            // A reader cannot do damage.
            return Ok(None);
        };
        control(&whole_file, libc::F_OFD_SETLK, WHOLE_FILE)?;
        Ok(Some(Self {
            _whole_file: whole_file,
            stand_in: memfd_create("locks", MemfdFlags::CLOEXEC)?,
        }))
    }
}

/// The record locks on one file.
#[derive(Default)]
pub struct Locks {
    holders: HashMap<u64, Holder>,
    claim: Option<Claim>,
}

impl Locks {
    fn target<'a>(&'a self, file: BorrowedFd<'a>) -> BorrowedFd<'a> {
        (self.claim.as_ref()).map_or(file, |claim| claim.stand_in.as_fd())
    }

    /// Takes or releases a lock. It fails with `EAGAIN` where it would have to wait.
    pub fn set(&mut self, file: BorrowedFd, handle: u64, owner: u64, lock: FileLock) -> Result<()> {
        if !self.holders.contains_key(&owner) {
            if lock.lock_type == UNLOCK {
                return Ok(());
            }
            if self.holders.is_empty() {
                self.claim = Claim::take(file)?;
            }
            let (fd, pid) = (for_locking(self.target(file))?, lock.pid);
            self.holders.insert(owner, Holder { fd, pid, handle });
        }
        control(&self.holders[&owner].fd, libc::F_OFD_SETLK, lock).map(drop)
    }

    /// The lock that is in the way of `lock`, with its process if that is known and the guest's.
    pub fn test(&self, file: BorrowedFd, owner: u64, lock: FileLock) -> Result<FileLock> {
        let holder = self.holders.get(&owner);
        let fd = holder.map_or(self.target(file), |holder| holder.fd.as_fd());
        let mut found = control(fd, libc::F_OFD_GETLK, lock)?;
        if found.lock_type != UNLOCK {
            // Only its holder does not see it.
            let probe = FileLock {
                lock_type: WHOLE_FILE.lock_type,
                ..found
            };
            let is_blind = |holder: &&Holder| {
                control(&holder.fd, libc::F_OFD_GETLK, probe).is_ok_and(|it| it.lock_type == UNLOCK)
            };
            found.pid = self.holders.values().find(is_blind).map_or(0, |it| it.pid);
        }
        Ok(found)
    }

    /// Ends a process's locks, as each `close` of the file does.
    pub fn release_owner(&mut self, owner: u64) {
        self.holders.remove(&owner);
    }

    /// Ends the locks that belong to an open file, of which FUSE says nothing more.
    pub fn release_handle(&mut self, handle: u64) {
        self.holders.retain(|_, holder| holder.handle != handle);
    }

    pub fn is_unused(&self) -> bool {
        self.holders.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lock(lock_type: i32, start: u64, end: u64, pid: u32) -> FileLock {
        FileLock {
            start,
            end,
            lock_type: lock_type as u32,
            pid,
        }
    }

    #[test]
    fn owners_exclude_each_other_and_other_machines_until_they_close() {
        let file = tempfile::tempfile().unwrap();
        let (file, mut here, mut there) = (file.as_fd(), Locks::default(), Locks::default());
        let write = |start, end, pid| lock(libc::F_WRLCK, start, end, pid);
        here.set(file, 1, 1, write(10, 19, 71)).unwrap();
        here.set(file, 2, 2, write(20, END, 72)).unwrap();
        assert_eq!(here.set(file, 2, 2, write(0, 10, 72)), Err(Errno::AGAIN));
        assert_eq!(there.set(file, 1, 1, write(19, 19, 1)), Err(Errno::AGAIN));
        let found = here.test(file, 3, write(0, 15, 0)).unwrap();
        assert_eq!((found.start, found.end, found.pid), (10, 19, 71));
        here.release_owner(1);
        here.release_handle(2);
        there.set(file, 1, 1, write(0, END, 1)).unwrap();
    }

    #[test]
    fn sqlites_shared_memory_is_for_one_machine_at_a_time() {
        let file = tempfile::NamedTempFile::with_suffix("-shm").unwrap();
        let (file, mut here, mut there) = (file.as_fd(), Locks::default(), Locks::default());
        let read = lock(libc::F_RDLCK, 128, 128, 1);
        here.set(file, 1, 1, read).unwrap();
        here.set(file, 2, 2, read).unwrap();
        assert_eq!(here.set(file, 2, 2, WHOLE_FILE), Err(Errno::AGAIN));
        assert_eq!(there.set(file, 1, 1, read), Err(Errno::AGAIN));
        drop(here);
        there.set(file, 1, 1, read).unwrap();
    }
}
