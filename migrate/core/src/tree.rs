//! A process tree, as /proc shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{major, statfs};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal,
};
use serde::{Deserialize, Serialize};

use crate::driver::{Device, Enclave};
use crate::network::Socket;
use crate::readiness::Needs;

/// A process, told from a later one with its PID by the time at which it began.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Process {
    pub pid: i32,
    began: u64,
}

/// A field of /proc/PID/stat, by its number in proc(5).
fn stat<T: FromStr>(pid: i32, field: usize) -> Option<T> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let (_, fields) = text.rsplit_once(") ")?;
    fields.split(' ').nth(field - 3)?.parse().ok()
}

/// The entries of a folder that are numbers.
fn numbers(folder: String) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    entries.filter_map(number).collect()
}

fn is_foreign_device(file: &fs::Metadata) -> bool {
    const MEMORY_DEVICES: u32 = 1;
    let kind = file.file_type();
    kind.is_block_device() || kind.is_char_device() && major(file.rdev()) != MEMORY_DEVICES
}

/// Whether this descriptor holds a lock that other machines see. The destination could not take it
/// before the commit, and CRIU would wait for it without end.
fn holds_shared_lock(pid: i32, number: i32) -> bool {
    // NFS, CIFS, SMB2 and Ceph, from linux/magic.h.
    const SHARED: [i64; 4] = [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400];
    let info = fs::read(format!("/proc/{pid}/fdinfo/{number}")).unwrap_or_default();
    String::from_utf8_lossy(&info).contains("\nlock:")
        && statfs(format!("/proc/{pid}/fd/{number}")).is_ok_and(|it| SHARED.contains(&it.f_type))
}

impl Process {
    pub fn find(pid: i32) -> Result<Self> {
        let began = stat(pid, 22).with_context(|| format!("there is no process {pid}"))?;
        Ok(Self { pid, began })
    }

    pub fn open(self) -> Result<OwnedFd> {
        let gone = || format!("process {} has ended", self.pid);
        let pid = Pid::from_raw(self.pid).with_context(gone)?;
        let file = pidfd_open(pid, PidfdFlags::empty()).with_context(gone)?;
        ensure!(Self::find(self.pid)? == self, gone());
        Ok(file)
    }

    pub fn descriptor(self, number: i32) -> Result<OwnedFd> {
        Ok(pidfd_getfd(self.open()?, number, PidfdGetfdFlags::empty())?)
    }

    /// Whether it has neither ended nor been sent SIGKILL.
    pub fn is_alive(self) -> bool {
        let is_doomed = |pending: u64| pending >> (libc::SIGKILL - 1) & 1 == 1;
        const PF_EXITING: u32 = 4;
        Self::find(self.pid).is_ok_and(|found| found == self)
            && stat(self.pid, 31).is_some_and(|pending| !is_doomed(pending))
            && stat::<u32>(self.pid, 9).is_some_and(|flags| flags & PF_EXITING == 0)
    }

    /// Kills it and its descendants. It waits a little for the end, but a tracer can delay that.
    pub fn kill(self) {
        Self::kill_all(&[self]);
    }

    pub fn kill_all(roots: &[Self]) {
        let roots = roots.iter().filter(|root| root.open().is_ok());
        let tree: BTreeSet<Self> = roots.flat_map(|root| root.tree()).collect();
        let files: Vec<OwnedFd> = tree.into_iter().flat_map(Self::open).collect();
        for file in &files {
            let _ = pidfd_send_signal(file, Signal::KILL);
        }
        if let Some(root) = files.first() {
            let moment = Timespec {
                tv_sec: 1,
                tv_nsec: 0,
            };
            let _ = poll(&mut [PollFd::new(root, PollFlags::IN)], Some(&moment));
        }
    }

    fn threads(self) -> Vec<i32> {
        numbers(format!("/proc/{}/task", self.pid))
    }

    /// Itself and its descendants.
    pub fn tree(self) -> Vec<Self> {
        let mut tree = vec![self];
        for thread in self.threads() {
            let children = fs::read_to_string(format!("/proc/{}/task/{thread}/children", self.pid));
            for child in children.unwrap_or_default().split_whitespace() {
                let child = child.parse().ok().and_then(|pid| Self::find(pid).ok());
                tree.extend(child.into_iter().flat_map(Self::tree));
            }
        }
        tree
    }

    /// The PID that it sees for itself.
    fn own_pid(self) -> Option<i32> {
        let status = fs::read(format!("/proc/{}/status", self.pid)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find(|line| line.starts_with("NSpid:"))?;
        line.split_whitespace().last()?.parse().ok()
    }
}

/// Where a process maps an enclave.
pub struct Mapping {
    /// In its own namespace.
    pub pid: i32,
    pub address: u64,
    pub enclave: u64,
}

#[derive(Default)]
pub struct Survey {
    /// By their IDs.
    pub enclaves: BTreeMap<u64, Enclave>,
    pub mappings: Vec<Mapping>,
    pub needs: Needs,
    /// Those in our network namespace.
    pub sockets: Vec<Socket>,
    /// Those that are neither ours nor the likes of /dev/null. CRIU refuses most of them.
    pub devices: BTreeSet<PathBuf>,
    pipes: BTreeMap<PathBuf, (i32, i32)>,
}

impl Survey {
    pub fn of(root: Process) -> Result<Self> {
        root.open()?;
        let (device, ours) = (Device::open()?, Device::numbers());
        let mut survey = Self::default();
        for process in root.tree() {
            survey.add_mappings(process, &device, &ours)?;
            survey.add_descriptors(process, &ours)?;
            if process.own_pid() == Some(process.pid) {
                survey.needs.ids.extend(process.threads());
            }
        }
        survey.needs.files.sort();
        survey.needs.files.dedup();
        Ok(survey)
    }

    /// Refuses a tree that is tied to this machine in a way that we can see beforehand.
    pub fn check(&self, root: Process) -> Result<()> {
        let pid = root.pid;
        let tree: Vec<i32> = root.tree().iter().map(|process| process.pid).collect();
        ensure!(
            !self.enclaves.is_empty(),
            "process {pid} and its children have no enclave"
        );
        ensure!(
            stat(pid, 6) == Some(pid) && stat(pid, 7) == Some(0),
            "process {pid} does not lead a session without a terminal: start it with setsid"
        );
        ensure!(
            !tree.contains(&(std::process::id() as i32)),
            "this command is itself a descendant of process {pid}"
        );
        if self.pipes.is_empty() {
            return Ok(());
        }
        for other in numbers("/proc".into())
            .iter()
            .filter(|other| !tree.contains(other))
        {
            for number in numbers(format!("/proc/{other}/fd")) {
                let target = fs::read_link(format!("/proc/{other}/fd/{number}"));
                if let Some((pid, number)) = self.pipes.get(&target.unwrap_or_default()) {
                    bail!(
                        "descriptor {number} of process {pid} is a pipe to process {other}, \
                         which would stay behind: use a file or /dev/null"
                    );
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, enclave: Enclave, process: Process) -> Result<u64> {
        let unbuilt = || format!("process {} is still building an enclave", process.pid);
        let info = enclave.info().with_context(unbuilt)?;
        if self.enclaves.insert(info.id, enclave).is_none() {
            self.needs.pages += info.pages;
        }
        Ok(info.id)
    }

    fn add_mappings(&mut self, process: Process, device: &Device, ours: &[u64]) -> Result<()> {
        let pid = process.pid;
        let entries = fs::read_dir(format!("/proc/{pid}/map_files"));
        for entry in entries.into_iter().flatten().flatten() {
            let Ok(file) = fs::metadata(entry.path()) else {
                continue;
            };
            if file.file_type().is_char_device() && ours.contains(&file.rdev()) {
                let range = entry.file_name().to_string_lossy().into_owned();
                let address = u64::from_str_radix(range.split('-').next().unwrap_or(""), 16)?;
                let enclave = self.add(device.mapped(pid, address)?, process)?;
                self.mappings.push(Mapping {
                    pid: process.own_pid().unwrap_or(pid),
                    address,
                    enclave,
                });
            } else if file.is_file() && file.nlink() > 0 {
                let path = fs::read_link(entry.path())?;
                // CRIU judges the rest.
                if path.to_str().is_some() && path.exists() {
                    self.needs.files.push((path, file.len()));
                }
            } else if is_foreign_device(&file) {
                self.devices.extend(fs::read_link(entry.path()));
            }
        }
        Ok(())
    }

    fn add_descriptors(&mut self, process: Process, ours: &[u64]) -> Result<()> {
        let network = |of: &str| fs::read_link(format!("/proc/{of}/ns/net")).ok();
        let shares_our_network = network(&process.pid.to_string()) == network("self");
        for number in numbers(format!("/proc/{}/fd", process.pid)) {
            let link = format!("/proc/{}/fd/{number}", process.pid);
            let (Ok(file), Ok(target)) = (fs::metadata(&link), fs::read_link(&link)) else {
                continue;
            };
            if file.file_type().is_fifo() && target.is_relative() {
                self.pipes.insert(target, (process.pid, number));
            } else if file.file_type().is_char_device() && ours.contains(&file.rdev()) {
                let enclave = Enclave(process.descriptor(number)?);
                // One without an enclave is simply opened again.
                if enclave.info().is_ok() {
                    self.add(enclave, process)?;
                }
            } else if file.file_type().is_socket() && shares_our_network {
                // It may have been closed meanwhile.
                let socket = process.descriptor(number).ok().and_then(Socket::of);
                self.sockets.extend(socket);
            } else if is_foreign_device(&file) && !target.starts_with("/dev/sgx_provision") {
                self.devices.insert(target);
            } else if holds_shared_lock(process.pid, number) {
                bail!(
                    "process {} holds a lock on {}, which cannot move on a network file system",
                    process.pid,
                    target.display()
                );
            }
        }
        Ok(())
    }
}
