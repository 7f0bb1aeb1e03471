//! The host's files that the guest's kernel knows, by their FUSE node numbers.
//!
//! A node is an `O_PATH` descriptor, so it means one file whatever happens to its names. A guest
//! can know more files than a process may hold open. Those that it has not opened then give up
//! their descriptors, and are found again by name, or reported stale if the name has moved on.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, openat, statx};
use rustix::io::{Errno, Result};

/// How far up a chain of closed folders is followed. Renames on the host can make it a loop.
const DEEPEST: usize = 512;

/// What tells a file from all others. The time of birth tells it from a later user of its inode.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    pub device: (u32, u32),
    inode: u64,
    birth: (i64, u32),
    kind: u32,
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            birth: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
            kind: u32::from(status.stx_mode) & libc::S_IFMT,
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }
}

pub fn status(fd: impl AsFd) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    statx(fd, c"", AtFlags::EMPTY_PATH, wanted)
}

/// A path to the very file of a descriptor, for the calls that take no `O_PATH` descriptor.
pub fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Opens the file of a descriptor anew. The host checks the user's permission.
pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(path_of(fd), flags | OFlags::CLOEXEC, Mode::empty())
}

/// Passes a name that cannot lead out of its folder.
pub fn component(name: &CStr) -> Result<&CStr> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL),
        bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
        _ => Ok(name),
    }
}

pub fn find(folder: impl AsFd, name: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(folder, component(name)?, flags, Mode::empty())
}

pub struct Node {
    pub share: usize,
    pub identity: Identity,
    /// How many handles the guest has on it.
    pub opens: usize,
    /// The time of change of the content that the guest may have cached.
    pub cached: Option<(i64, u32)>,
    /// The folder and name by which it was last seen. Without one, it keeps its descriptor.
    place: Option<(u64, CString)>,
    fd: Option<Arc<OwnedFd>>,
    lookups: u64,
    last_use: u64,
}

pub struct Nodes {
    nodes: HashMap<u64, Node>,
    /// Linux lets a folder have one name, so a file in two shares is two nodes.
    numbers: HashMap<(usize, Identity), u64>,
    /// Counts uses, and so gives each node a number that no other has had.
    clock: u64,
    descriptors: usize,
    most_descriptors: usize,
}

impl Nodes {
    pub fn new(most_descriptors: usize) -> Self {
        Self {
            nodes: HashMap::new(),
            numbers: HashMap::new(),
            clock: fuse_backend_rs::abi::fuse_abi::ROOT_ID,
            descriptors: 0,
            most_descriptors,
        }
    }

    pub fn get(&mut self, number: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&number).ok_or(Errno::STALE)
    }

    /// Counts a lookup of a file, and gives its node's number.
    pub fn remember(
        &mut self,
        share: usize,
        place: Option<(u64, &CStr)>,
        fd: OwnedFd,
        identity: Identity,
    ) -> u64 {
        self.clock += 1;
        let number = *self.numbers.entry((share, identity)).or_insert(self.clock);
        let node = self.nodes.entry(number).or_insert(Node {
            share,
            identity,
            opens: 0,
            cached: None,
            place: None,
            fd: None,
            lookups: 0,
            last_use: 0,
        });
        node.lookups += 1;
        node.place = place.map(|(folder, name)| (folder, name.into()));
        self.hold(number, Arc::new(fd));
        number
    }

    /// Notes that a name now belongs to another file, which the guest may know.
    pub fn renamed(&mut self, folder: u64, name: &CStr) -> Result<()> {
        let identity = Identity::of(&status(find(self.fd(folder)?, name)?)?);
        let share = self.get(folder)?.share;
        if let Some(&number) = self.numbers.get(&(share, identity)) {
            self.get(number)?.place = Some((folder, name.into()));
        }
        Ok(())
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&number) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.descriptors -= usize::from(node.fd.is_some());
            self.numbers.remove(&(node.share, node.identity));
            self.nodes.remove(&number);
        }
    }

    pub fn fd(&mut self, number: u64) -> Result<Arc<OwnedFd>> {
        self.fd_within(number, DEEPEST)
    }

    fn fd_within(&mut self, number: u64, depth: usize) -> Result<Arc<OwnedFd>> {
        let node = self.get(number)?;
        let fd = match (node.fd.clone(), node.identity) {
            (Some(fd), _) => fd,
            (None, identity) => {
                let place = node.place.clone().filter(|_| depth > 0);
                let (folder, name) = place.ok_or(Errno::STALE)?;
                match find(self.fd_within(folder, depth - 1)?, &name) {
                    Ok(fd) if Identity::of(&status(&fd)?) == identity => Arc::new(fd),
                    // The guest's kernel answers this by looking the whole path up again.
                    Ok(_) | Err(Errno::NOENT) => return Err(Errno::STALE),
                    Err(error) => return Err(error),
                }
            }
        };
        self.hold(number, Arc::clone(&fd));
        Ok(fd)
    }

    fn hold(&mut self, number: u64, fd: Arc<OwnedFd>) {
        if self.descriptors >= self.most_descriptors {
            self.close_idle();
        }
        self.clock += 1;
        if let Some(node) = self.nodes.get_mut(&number) {
            node.last_use = self.clock;
            self.descriptors += usize::from(node.fd.replace(fd).is_none());
        }
    }

    /// Closes half of the descriptors that can go. Folders go last: a process may be in one.
    fn close_idle(&mut self) {
        let mut idle: Vec<_> = (self.nodes.values_mut())
            .filter(|node| node.fd.is_some() && node.place.is_some() && node.opens == 0)
            .collect();
        idle.sort_unstable_by_key(|node| (node.identity.kind().is_dir(), node.last_use));
        idle.truncate(idle.len().div_ceil(2));
        self.descriptors -= idle.len();
        idle.into_iter().for_each(|node| node.fd = None);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn look_up(nodes: &mut Nodes, folder: u64, name: &str) -> u64 {
        let name = CString::new(name).unwrap();
        let fd = find(nodes.fd(folder).unwrap(), &name).unwrap();
        let identity = Identity::of(&status(&fd).unwrap());
        nodes.remember(0, Some((folder, &name)), fd, identity)
    }

    #[test]
    fn past_the_limit_on_descriptors_a_node_is_its_own_file_or_stale() {
        let top = tempfile::tempdir().unwrap();
        let mut nodes = Nodes::new(4);
        let fd = fs::File::open(&top).unwrap();
        let identity = Identity::of(&status(&fd).unwrap());
        let root = nodes.remember(0, None, fd.into(), identity);
        let files: Vec<_> = (0..50)
            .map(|name| {
                let name = name.to_string();
                fs::write(top.path().join(&name), &name).unwrap();
                let number = look_up(&mut nodes, root, &name);
                nodes.get(number).unwrap().opens = usize::from(name == "0");
                number
            })
            .collect();
        assert!(nodes.descriptors <= 4);
        for (from, to) in [("10", "0"), ("11", "1"), ("2", "moved")] {
            fs::rename(top.path().join(from), top.path().join(to)).unwrap();
        }
        nodes.renamed(root, c"moved").unwrap();
        let mut read =
            |index: usize| (nodes.fd(files[index])).map(|fd| fs::read(path_of(&fd)).unwrap());
        assert_eq!(read(0), Ok(b"0".into()));
        assert_eq!(read(1), Err(Errno::STALE));
        assert_eq!(read(2), Ok(b"2".into()));
        assert_eq!(read(3), Ok(b"3".into()));
    }

    #[test]
    fn no_name_leads_out_of_its_folder() {
        let top = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("..", top.path().join("up")).unwrap();
        let folder = fs::File::open(&top).unwrap();
        for name in [c"..", c".", c"", c"up/x", c"/"] {
            assert_eq!(find(&folder, name).err(), Some(Errno::INVAL), "{name:?}");
        }
        let link = find(&folder, c"up").unwrap();
        assert_eq!(find(link, c"x").err(), Some(Errno::NOTDIR));
    }
}
