//! Sorting one process's mappings and descriptors into a survey.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use procfs::process::{MMPermissions, MemoryMaps};
use rustix::fs::{major, minor};
use socket2::{Domain, Protocol, Type};

use super::{Mapping, Survey};
use crate::carry::Link;
use crate::criu::MAX_DELETED_FILE;
use crate::driver::{Device, Enclave, KernelEnclave};
use crate::files::{Access, FileSystem, OpenFile};
use crate::network::Socket;
use crate::process::{Process, numbers};

/// The kinds of descriptor without a file that CRIU restores, beside timers, inotify and pidfds.
const RESTORABLE: [&str; 4] = ["[eventfd]", "[eventpoll]", "[signalfd]", "[fanotify]"];

fn is_ours(file: &Metadata, ours: &[u64]) -> bool {
    file.file_type().is_char_device() && ours.contains(&file.rdev())
}

impl Survey {
    fn refuse(&mut self, process: Process, reason: String) {
        self.obstacles
            .push(format!("process {} {reason}", process.pid));
    }

    fn add_enclave(&mut self, enclave: KernelEnclave, process: Process) -> Result<u64> {
        let unbuilt = || format!("process {} is still building an enclave", process.pid);
        let id = enclave.info().with_context(unbuilt)?.id;
        self.enclaves.insert(id, Box::new(enclave));
        Ok(id)
    }

    pub(super) fn add_path(&mut self, path: PathBuf, link: PathBuf, access: Access) {
        let known = self.files.entry(path);
        let known = known.or_insert_with(|| OpenFile::new(link.clone(), access));
        if known.access < access {
            (known.link, known.access) = (link, access);
        }
    }

    /// The content of such a file is each machine's own.
    fn add_synthetic(&mut self, process: Process, path: PathBuf, link: PathBuf) {
        let owner = path
            .strip_prefix("/proc")
            .ok()
            .and_then(|it| it.iter().next());
        match owner.and_then(|pid| pid.to_str()?.parse::<i32>().ok()) {
            None => self.add_path(path, link, Access::Exists),
            Some(pid) => self.process_files.push((process, pid, path)),
        }
    }

    fn add_device(&mut self, path: PathBuf, file: &Metadata) {
        let is_char = file.file_type().is_char_device();
        // The numbers are from Linux's list of devices.
        match (major(file.rdev()), minor(file.rdev())) {
            _ if path == Path::new("/dev/sgx_provision") => {}
            (5, 2) if is_char => self.has_terminal_master = true,
            // The likes of /dev/null, consoles, and /dev/net/tun.
            (1 | 4 | 5, _) | (10, 200) if is_char => {}
            (136..=143, _) if is_char => drop(self.terminals.insert(path)),
            _ => drop(self.devices.insert(path)),
        }
    }

    /// CRIU copies shared memory, and a file that has no name left.
    fn add_unnamed(&mut self, process: Process, path: &Path, file: &Metadata) {
        let text = path.to_string_lossy();
        if text.starts_with("/SYSV") && !process.has_own_namespace("ipc") {
            *self.segments.entry((file.dev(), file.ino())).or_default() += 1;
        }
        // FUSE gives a file of O_TMPFILE its folder's name, under which CRIU cannot make it again.
        if let Some(folder) = text.strip_suffix("// (deleted)") {
            return self.refuse(process, format!("holds a file with no name in the shared folder {folder}: start it with TMPDIR=/dev/shm, or have it close that file"));
        }
        if !self.unnamed.insert((file.dev(), file.ino())) {
            return;
        }
        let bytes = file.blocks() * 512;
        if text.starts_with("/memfd:") || text == "/dev/zero (deleted)" {
            self.shared_memory.push((file.dev(), file.ino()));
        }
        if text.starts_with("/memfd:") {
            self.memory += bytes;
        } else if !text.starts_with("/SYSV") && text != "/dev/zero (deleted)" {
            if bytes.max(file.len()) > MAX_DELETED_FILE {
                let most = MAX_DELETED_FILE >> 20;
                self.refuse(process, format!("holds {text}, and a deleted file can have at most {most} MiB: have it close that"));
            }
            self.memory += bytes;
            self.deleted_bytes += bytes;
            // CRIU makes it there again, for a moment.
            if let Some(folder) = path.parent() {
                self.add_path(folder.into(), folder.into(), Access::Exists);
            }
        }
    }

    /// Adds whatever a link in /proc leads to that has, or had, a path.
    fn add_file(&mut self, process: Process, link: PathBuf, file: &Metadata, access: Access) {
        let Some(path) = fs::read_link(&link).ok().filter(|path| path.is_absolute()) else {
            return;
        };
        let (kind, system) = (file.file_type(), self.file_systems.entry(file.dev()));
        let system = *system.or_insert_with(|| FileSystem::of(&link));
        let is_deleted =
            path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)") && !path.exists();
        if kind.is_char_device() || kind.is_block_device() {
            self.add_device(path, file);
        } else if system == FileSystem::Synthetic {
            self.add_synthetic(process, path, link);
        } else if system == FileSystem::Queues {
            let name = path.display();
            self.refuse(process, format!("holds the POSIX message queue {name}, which cannot move: have it use a Unix socket"));
        } else if !is_deleted {
            let access = if file.is_file() {
                access
            } else {
                Access::Exists
            };
            self.add_path(path, link, access);
        } else if file.nlink() == 0 {
            self.add_unnamed(process, &path, file);
        } else if let Some((name, links)) = Link::find(&path, file) {
            self.add_path(name, link, access);
            self.links.extend(links);
        } else {
            let name = path.display();
            self.refuse(
                process,
                format!(
                    "holds {name}, which lives on in another folder: have it open that file again"
                ),
            );
        }
    }

    pub(super) fn add_mappings(
        &mut self,
        process: Process,
        device: &Device,
        ours: &[u64],
    ) -> Result<()> {
        let (maps, pid) = (process.read::<MemoryMaps>("maps"), process.own_pid());
        for map in maps.into_iter().flatten() {
            let (address, end) = map.address;
            let link = process.path(&format!("map_files/{address:x}-{end:x}"));
            // A System V segment's inode is its ID, which may be 0.
            let Some(Ok(file)) = (map.dev != (0, 0)).then(|| fs::metadata(&link)) else {
                continue;
            };
            if is_ours(&file, ours) {
                let enclave = self.add_enclave(device.mapped(process.pid, address)?, process)?;
                self.mappings.push(Mapping {
                    pid,
                    address,
                    enclave,
                });
            } else if map
                .perms
                .contains(MMPermissions::WRITE | MMPermissions::SHARED)
            {
                self.add_file(process, link, &file, Access::Writes);
            } else {
                self.add_file(process, link, &file, Access::Reads);
            }
        }
        for link in ["cwd", "root"].map(|name| process.path(name)) {
            if let Ok(folder) = fs::metadata(&link) {
                self.add_file(process, link, &folder, Access::Exists);
            }
        }
        Ok(())
    }

    fn add_socket(&mut self, process: Process, number: i32, inode: u64) -> Option<()> {
        let socket = socket2::Socket::from(process.descriptor(number).ok()?);
        let protocol = socket.protocol().ok()?;
        let is_usual = matches!(
            protocol,
            Some(Protocol::TCP | Protocol::UDP | Protocol::UDPLITE)
        );
        match socket.domain().ok()? {
            Domain::UNIX => self.collected.add(inode, socket, process, number),
            Domain::IPV4 | Domain::IPV6 if is_usual || socket.r#type().ok()? == Type::RAW => {
                self.sockets.extend(Socket::of(&socket));
            }
            Domain::PACKET => {}
            domain if domain == libc::AF_NETLINK.into() => {}
            domain => {
                let (family, protocol) = (i32::from(domain), protocol.map_or(0, i32::from));
                self.refuse(process, format!("has a socket of family {family} and protocol {protocol} as descriptor {number}, which cannot move: have it use TCP, UDP or a Unix socket"));
            }
        }
        Some(())
    }

    /// CRIU opens a pidfd again if its process moves too, or has ended. Go holds one for each child.
    fn add_pidfd(&mut self, process: Process, number: i32) {
        const ENDED: i32 = -1;
        let pid = process.descriptor_field(number, "Pid");
        let pid = pid.and_then(|pid| pid.parse().ok()).unwrap_or(ENDED);
        let flags = process.descriptor_flags(number).unwrap_or_default();
        if flags as u32 & libc::PIDFD_THREAD != 0 {
            self.refuse(process, format!("has a thread's pidfd as descriptor {number}, which cannot move: have it close that"));
        } else if pid != ENDED && self.processes.iter().all(|it| it.pid != pid) {
            self.refuse(process, format!("has as descriptor {number} a pidfd of process {pid}, which would stay behind: have it close that"));
        }
    }

    fn add_open_file(&mut self, process: Process, number: i32, link: PathBuf, file: &Metadata) {
        let access = match process.descriptor_flags(number).unwrap_or(libc::O_RDWR) {
            flags if flags & libc::O_PATH != 0 => Access::Exists,
            flags if flags & libc::O_ACCMODE == libc::O_RDONLY => Access::Reads,
            flags if flags & libc::O_ACCMODE == libc::O_WRONLY && flags & libc::O_APPEND != 0 => {
                Access::Appends
            }
            _ => Access::Writes,
        };
        let (path, lock) = (
            fs::read_link(&link).unwrap_or_default(),
            process.descriptor_field(number, "lock"),
        );
        // The destination could not take it before the commit, and CRIU would wait for it without end.
        if lock.is_some() && FileSystem::of(&link) == FileSystem::Network {
            self.refuse(process, format!("holds a lock on {}, which cannot move on a network file system: keep that file on a local disk", path.display()));
        }
        self.add_file(process, link, file, access);
        if let Some(known) = self.files.get_mut(&path) {
            known.is_output |= matches!(number, 1 | 2);
            known.is_locked |= lock.is_some_and(|lock| lock.contains("WRITE"));
        }
    }

    pub(super) fn add_descriptors(&mut self, process: Process, ours: &[u64]) -> Result<()> {
        let has_own_network = process.has_own_namespace("net");
        for number in numbers(process.path("fd")) {
            let link = process.path(&format!("fd/{number}"));
            // Any of them may have been closed meanwhile.
            let (Ok(file), Ok(target)) = (fs::metadata(&link), fs::read_link(&link)) else {
                continue;
            };
            if let Some(kind) = target.to_string_lossy().strip_prefix("anon_inode:") {
                if kind == "[timerfd]" {
                    self.timers.push((process, number));
                } else if kind == "inotify" {
                    self.watchers.push((process, number));
                } else if kind == "[pidfd]" {
                    self.add_pidfd(process, number);
                } else if !RESTORABLE.contains(&kind) {
                    self.refuse(process, format!("has {kind} as descriptor {number}, which cannot move: have it do without"));
                }
            } else if file.file_type().is_fifo() && target.is_relative() {
                self.pipes.insert(target, (process.pid, number));
            } else if is_ours(&file, ours) {
                let enclave = process.descriptor(number).map(KernelEnclave);
                // One without an enclave is simply opened again.
                if let Some(enclave) = enclave.ok().filter(|it| it.info().is_ok()) {
                    self.add_enclave(enclave, process)?;
                }
            } else if file.file_type().is_socket() && target.is_relative() {
                if !has_own_network {
                    self.add_socket(process, number, file.ino());
                }
            } else {
                self.add_open_file(process, number, link, &file);
            }
        }
        Ok(())
    }
}
