//! What the server knows of one device's files: nodes, open handles, owners and locks.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuse_backend_rs::abi::fuse_abi::{Attr, OpenOptions, ROOT_ID, stat64};
use fuse_backend_rs::api::filesystem::{Context, Entry};
use rustix::fs::{FileType, Mode, OFlags, Statx, chmod};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

use crate::locks::Locks;
use crate::nodes::{Identity, Nodes, component, find, path_of, reopen, status};
use crate::owners::Owners;
use crate::{Access, Event, Notify, Share};

const FOR_GOOD: Duration = Duration::from_secs(1 << 24);
/// Each lookup brings fresh attributes. This only saves asking again for the permission check.
const FOLDER_ATTRIBUTES: Duration = Duration::from_millis(100);
/// After this long, a further change to a file is sure to give it another time of change.
const SETTLED: Duration = Duration::from_secs(2);
/// How long the guest may keep the name of a folder that is [`is_dormant`], as is the one above it.
/// Otherwise most requests would be for the same few folders on the way to a library.
const DORMANT_NAME: Duration = Duration::from_millis(100);
const DORMANT: Duration = Duration::from_secs(3600);

pub struct Handle {
    pub node: u64,
    pub file: File,
}

pub struct Tree {
    pub access: Access,
    pub nodes: Nodes,
    pub owners: Owners,
    /// By node.
    pub locks: HashMap<u64, Locks>,
    shares: Vec<Share>,
    handles: HashMap<u64, Arc<Handle>>,
    last_handle: u64,
    /// The host's file systems, in the order in which they were met.
    devices: Vec<(u32, u32)>,
    notify: Notify,
}

impl Tree {
    pub fn new(access: Access, shares: Vec<Share>, notify: Notify) -> Self {
        // The rest is for open files, and for the other device.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        Self {
            access,
            nodes: Nodes::new(descriptors.min(1 << 16) as usize),
            owners: Owners::new(),
            locks: HashMap::new(),
            shares,
            handles: HashMap::new(),
            last_handle: 0,
            devices: Vec::new(),
            notify,
        }
    }

    /// The descriptor of a node that is to be changed.
    pub fn writable(&mut self, node: u64) -> Result<Arc<OwnedFd>> {
        if self.access == Access::Cached || node == ROOT_ID {
            return Err(Errno::ROFS);
        }
        self.nodes.fd(node)
    }

    /// The guest sees one file system, so each of the host's has its own range of inode numbers.
    pub fn inode_number(&mut self, device: (u32, u32), inode: u64) -> u64 {
        let known = self.devices.iter().position(|it| *it == device);
        let index = known.unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ ((index as u64) << 48)
    }

    /// A file's attributes, and how long the guest may rely on them.
    pub fn attributes(&mut self, file: &Statx) -> (stat64, Duration) {
        let identity = Identity::of(file);
        let (uid, gid) = self.owners.of(file);
        let attributes = Attr {
            ino: self.inode_number(identity.device, file.stx_ino),
            size: file.stx_size,
            blocks: file.stx_blocks,
            atime: file.stx_atime.tv_sec as u64,
            mtime: file.stx_mtime.tv_sec as u64,
            ctime: file.stx_ctime.tv_sec as u64,
            atimensec: file.stx_atime.tv_nsec,
            mtimensec: file.stx_mtime.tv_nsec,
            ctimensec: file.stx_ctime.tv_nsec,
            mode: file.stx_mode.into(),
            nlink: file.stx_nlink,
            uid,
            gid,
            rdev: rustix::fs::makedev(file.stx_rdev_major, file.stx_rdev_minor) as u32,
            blksize: file.stx_blksize,
            flags: 0,
        };
        let lifetime = match (self.access, identity.kind()) {
            (Access::Cached, _) => FOR_GOOD,
            (Access::Coherent, FileType::Directory) => FOLDER_ATTRIBUTES,
            (Access::Coherent, _) => Duration::ZERO,
        };
        (attributes.into(), lifetime)
    }

    /// The attributes of the device's root, which holds the shares and cannot be listed.
    pub fn root_attributes() -> (stat64, Duration) {
        let attributes = Attr {
            ino: ROOT_ID,
            mode: libc::S_IFDIR | 0o111,
            nlink: 2,
            ..Attr::default()
        };
        (attributes.into(), FOR_GOOD)
    }

    fn entry(&mut self, share: usize, place: Option<(u64, &CStr)>, fd: OwnedFd) -> Result<Entry> {
        let file = status(&fd)?;
        let (attr, attr_timeout) = self.attributes(&file);
        let entry_timeout = match place.filter(|_| self.access == Access::Coherent) {
            None => FOR_GOOD,
            Some((above, _))
                if is_dormant(&file) && is_dormant(&status(self.nodes.fd(above)?)?) =>
            {
                DORMANT_NAME
            }
            Some(_) => Duration::ZERO,
        };
        Ok(Entry {
            inode: self.nodes.remember(share, place, fd, Identity::of(&file)),
            attr,
            attr_timeout,
            entry_timeout,
            ..Entry::default()
        })
    }

    pub fn child(&mut self, folder: u64, name: &CStr, fd: OwnedFd) -> Result<Entry> {
        let share = self.nodes.get(folder)?.share;
        self.entry(share, Some((folder, name)), fd)
    }

    fn enter_share(&mut self, name: &CStr) -> io::Result<Entry> {
        let index: usize = name.to_string_lossy().parse().or(Err(Errno::NOENT))?;
        let share = self.shares.get(index).ok_or(Errno::NOENT)?;
        if share.is_made_on_demand {
            (DirBuilder::new().recursive(true).mode(0o700)).create(&share.path)?;
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::open(&share.path, flags, Mode::empty())?;
        Ok(self.entry(index, None, fd)?)
    }

    pub fn look_up(&mut self, folder: u64, name: &CStr) -> io::Result<Entry> {
        if folder == ROOT_ID {
            return self.enter_share(name);
        }
        match find(self.nodes.fd(folder)?, name) {
            // Node 0 is an absence that the guest may remember.
            Err(Errno::NOENT) if self.access == Access::Cached => Ok(Entry {
                entry_timeout: FOR_GOOD,
                ..Entry::default()
            }),
            found => Ok(self.child(folder, name, found?)?),
        }
    }

    /// Makes a file by `make`, which gives a descriptor of it, and hands it to its creator.
    pub fn make(
        &mut self,
        creator: &Context,
        (folder, name): (u64, &CStr),
        mode: u32,
        make: impl FnOnce(&OwnedFd, &CStr) -> Result<OwnedFd>,
    ) -> Result<(Entry, OwnedFd)> {
        let parent = self.writable(folder)?;
        let made = make(&parent, component(name)?);
        let made = self.stored(&parent, made)?;
        // The guest has applied its umask, and ours must not take more away.
        let given = u32::from(status(&made)?.stx_mode);
        if mode & 0o777 & !given != 0 && !has_default_acl(&parent) {
            let _ = chmod(path_of(&made), Mode::from_raw_mode(given | mode & 0o777));
        }
        (self.owners).created(&made, &status(&parent)?, (creator.uid, creator.gid))?;
        let entry = self.child(folder, name, reopen(&made, OFlags::PATH)?)?;
        Ok((entry, made))
    }

    /// Passes on the result of a write, and reports a failure of the host's storage.
    pub fn stored<T>(&self, fd: impl AsFd, result: Result<T>) -> Result<T> {
        if let Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::IO)) = result {
            self.report(fd, error, false);
        }
        result
    }

    pub fn report(&self, fd: impl AsFd, error: Errno, is_unnoticed: bool) {
        (self.notify)(Event::WriteFailed {
            path: std::fs::read_link(path_of(&fd)).unwrap_or_default(),
            error: error.into(),
            is_unnoticed,
        });
    }

    pub fn open(&mut self, node: u64, flags: OFlags) -> Result<(u64, OpenOptions)> {
        let flags = flags & (OFlags::RWMODE | OFlags::TRUNC);
        let fd = match flags {
            OFlags::RDONLY => self.nodes.fd(node)?,
            _ => self.writable(node)?,
        };
        let file = status(&fd)?;
        let kind = Identity::of(&file).kind();
        // Devices, FIFOs and sockets are the guest's own, and its kernel never asks for them.
        if !kind.is_file() && !kind.is_dir() {
            return Err(Errno::NXIO);
        }
        let opened = reopen(&fd, flags)?;
        let caching = match self.access {
            Access::Cached => OpenOptions::KEEP_CACHE | OpenOptions::CACHE_DIR,
            Access::Coherent if kind.is_dir() => OpenOptions::empty(),
            // Without the cache, a program would be read again each time that it starts.
            Access::Coherent if flags == OFlags::RDONLY && is_settled_program(&file) => {
                let version = Some((file.stx_ctime.tv_sec, file.stx_ctime.tv_nsec));
                match std::mem::replace(&mut self.nodes.get(node)?.cached, version) == version {
                    true => OpenOptions::KEEP_CACHE,
                    false => OpenOptions::empty(),
                }
            }
            Access::Coherent => OpenOptions::DIRECT_IO,
        };
        Ok((self.add_handle(node, opened)?, caching))
    }

    pub fn add_handle(&mut self, node: u64, fd: OwnedFd) -> Result<u64> {
        self.nodes.get(node)?.opens += 1;
        self.last_handle += 1;
        let file = fd.into();
        (self.handles).insert(self.last_handle, Arc::new(Handle { node, file }));
        Ok(self.last_handle)
    }

    pub fn handle(&self, number: u64) -> Result<Arc<Handle>> {
        self.handles.get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn close(&mut self, number: u64) -> Result<()> {
        let handle = self.handles.remove(&number).ok_or(Errno::BADF)?;
        self.unlock(handle.node, |locks| locks.release_handle(number));
        self.nodes.get(handle.node)?.opens -= 1;
        Ok(())
    }

    pub fn unlock(&mut self, node: u64, release: impl FnOnce(&mut Locks)) {
        if let Some(locks) = self.locks.get_mut(&node) {
            release(locks);
            if locks.is_unused() {
                self.locks.remove(&node);
            }
        }
    }
}

/// Whether a folder's ACL, and not a umask, limits the modes of new files in it.
fn has_default_acl(folder: &OwnedFd) -> bool {
    rustix::fs::getxattr(path_of(folder), c"system.posix_acl_default", &mut [0u8; 0]).is_ok()
}

/// The least time that has passed since a file or its attributes changed. No program can set it.
fn age(file: &Statx) -> Duration {
    let changed = Duration::from_secs(file.stx_ctime.tv_sec.max(0) as u64 + 1);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(changed)
}

fn is_settled_program(file: &Statx) -> bool {
    file.stx_mode & 0o111 != 0 && age(file) >= SETTLED
}

/// Whether this is a folder in which no name has changed for long.
fn is_dormant(file: &Statx) -> bool {
    Identity::of(file).kind().is_dir() && age(file) >= DORMANT
}
