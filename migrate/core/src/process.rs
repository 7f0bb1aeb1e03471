//! A process and its descendants, as /proc shows them.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use procfs::process::{Stat, StatFlags, Status};
use procfs::{FromBufRead, FromRead};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal,
};
use serde::{Deserialize, Serialize};

/// A process, told from a later one with its PID by the time at which it began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Process {
    pub pid: i32,
    pub began: u64,
}

/// Returns the entries of a folder that are numbers.
pub(crate) fn numbers(folder: PathBuf) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    entries.filter_map(number).collect()
}

impl Process {
    pub fn find(pid: i32) -> Result<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok();
        let stat = stat.with_context(|| format!("there is no process {pid}"))?;
        let began = stat.starttime;
        Ok(Self { pid, began })
    }

    /// Returns the path of one of its files in /proc.
    pub(crate) fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Parses one of its files in /proc. Names in them need not be UTF-8, which `procfs` insists on.
    pub(crate) fn read<T: FromBufRead>(self, name: &str) -> Option<T> {
        let bytes = fs::read(self.path(name)).ok()?;
        T::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
    }

    /// Returns `None` once it has ended.
    pub(crate) fn stat(self) -> Option<Stat> {
        let stat = Stat::from_file(self.path("stat")).ok();
        stat.filter(|stat| stat.starttime == self.began)
    }

    /// Returns a pidfd.
    pub fn open(self) -> Result<OwnedFd> {
        let gone = || format!("process {} has ended", self.pid);
        let pid = Pid::from_raw(self.pid).with_context(gone)?;
        let file = pidfd_open(pid, PidfdFlags::empty()).with_context(gone)?;
        ensure!(Self::find(self.pid)? == self, gone());
        Ok(file)
    }

    /// Returns a copy of one of its descriptors.
    pub fn descriptor(self, number: i32) -> Result<OwnedFd> {
        Ok(pidfd_getfd(self.open()?, number, PidfdGetfdFlags::empty())?)
    }

    pub(crate) fn is_alive(self) -> bool {
        self.stat().is_some_and(|stat| {
            let is_killed = stat.signal >> (libc::SIGKILL - 1) & 1 == 1;
            !is_killed && stat.flags & StatFlags::PF_EXITING.bits() == 0
        })
    }

    /// Sends a signal to these processes and their descendants, and returns their pidfds.
    pub(crate) fn signal_trees(roots: &[Self], signal: Signal) -> Vec<OwnedFd> {
        let roots = roots.iter().filter(|root| root.open().is_ok());
        let tree: BTreeSet<Self> = roots.flat_map(|root| root.tree()).collect();
        let files: Vec<OwnedFd> = tree.into_iter().flat_map(Self::open).collect();
        for file in &files {
            let _ = pidfd_send_signal(file, signal);
        }
        files
    }

    /// Kills them. It waits a little for the end, but a tracer can delay that.
    pub(crate) fn kill_trees(roots: &[Self]) {
        if let Some(root) = Self::signal_trees(roots, Signal::KILL).first() {
            let moment = Timespec {
                tv_sec: 1,
                tv_nsec: 0,
            };
            let _ = poll(&mut [PollFd::new(root, PollFlags::IN)], Some(&moment));
        }
    }

    pub(crate) fn threads(self) -> Vec<i32> {
        numbers(self.path("task"))
    }

    pub(crate) fn tree(self) -> Vec<Self> {
        let mut tree = vec![self];
        for thread in self.threads() {
            let children = fs::read_to_string(self.path(&format!("task/{thread}/children")));
            for child in children.unwrap_or_default().split_whitespace() {
                let child = child.parse().ok().and_then(|pid| Self::find(pid).ok());
                tree.extend(child.into_iter().flat_map(Self::tree));
            }
        }
        tree
    }

    /// Returns the PID that it sees for itself, which is the same after a restore.
    pub(crate) fn own_pid(self) -> i32 {
        let pids = self.read::<Status>("status").and_then(|it| it.nspid);
        pids.and_then(|mut pids| pids.pop()).unwrap_or(self.pid)
    }

    /// Returns the name of its namespace of this kind. A zombie has few.
    pub(crate) fn namespace(self, kind: &str) -> Option<PathBuf> {
        fs::read_link(self.path(&format!("ns/{kind}"))).ok()
    }

    /// Whether it is in another namespace of this kind than we are.
    pub(crate) fn has_own_namespace(self, kind: &str) -> bool {
        let ours = fs::read_link(format!("/proc/self/ns/{kind}")).ok();
        self.namespace(kind).is_some_and(|its| ours != Some(its))
    }

    /// Returns the flags with which a descriptor is open.
    pub(crate) fn descriptor_flags(self, number: i32) -> Option<i32> {
        i32::from_str_radix(&self.descriptor_field(number, "flags")?, 8).ok()
    }

    /// Returns a field of a descriptor's `fdinfo`.
    pub(crate) fn descriptor_field(self, number: i32, field: &str) -> Option<String> {
        let info = fs::read(self.path(&format!("fdinfo/{number}"))).ok()?;
        let value = |line: &str| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into());
        String::from_utf8_lossy(&info).lines().find_map(value)
    }
}
