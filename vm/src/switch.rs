//! A private Ethernet among the runs that name the same network.
//!
//! The network is a folder of the user's. Member N holds a lock on `N.name`, which has its name,
//! and takes frames on the socket `N.socket`. Its addresses end in N. No process is in charge, so
//! members come and go in any order.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nestedsgx_init::Card;
use rustix::fs::{FlockOperation, flock};

use crate::durable;

/// How often the list of members is read.
const CENSUS: Duration = Duration::from_millis(200);
/// How long a frame waits for a member that is not reading, before it is dropped.
const CONGESTION: Duration = Duration::from_millis(50);
/// QEMU's own limit.
const LONGEST_FRAME: usize = 68 * 1024;

/// The name of a network or of a machine on it: one label of a host name, in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct Label(String);

impl FromStr for Label {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= 63
                && text.starts_with(|first: char| first.is_ascii_alphabetic())
                && text
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || it == b'-'),
            "a name has up to 63 letters, digits and '-', and starts with a letter"
        );
        Ok(Self(text.to_ascii_lowercase()))
    }
}

/// The network to join, and the machine's name on it.
#[derive(Clone, Debug)]
pub struct Network {
    pub name: Label,
    pub machine: Option<Label>,
}

/// Names by number.
type Members = BTreeMap<u8, String>;

fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 3, number)
}

/// Lines for `/etc/hosts`.
fn hosts(members: &Members) -> String {
    let line = |(number, name): (&u8, _)| format!("{} {name}\n", address(*number));
    members.iter().map(line).collect()
}

/// The members that are running. The caller has the folder's lock.
fn members(folder: &Path) -> io::Result<Members> {
    let member = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let number = entry
            .file_name()
            .to_str()?
            .strip_suffix(".name")?
            .parse()
            .ok()?;
        let file = File::open(entry.path()).ok()?;
        flock(&file, FlockOperation::NonBlockingLockShared).err()?;
        Some((number, io::read_to_string(file).ok()?))
    };
    Ok(fs::read_dir(folder)?.filter_map(member).collect())
}

pub struct Member {
    folder: File,
    number: u8,
    _claim: File,
    socket: UnixDatagram,
    members: Mutex<Members>,
    pub name: String,
}

/// A short path into a folder, since the address of a socket has little room.
fn inside(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl Member {
    pub fn join(network: &Network) -> Result<Self> {
        let name = &network.name.0;
        (crate::state::home())
            .and_then(|home| Self::join_in(&home.join("networks").join(name), &network.machine))
            .with_context(|| format!("cannot join the network {name}"))
    }

    fn join_in(path: &Path, name: &Option<Label>) -> Result<Self> {
        durable::create_folder(path)?;
        let (folder, _lock) = (File::open(path)?, durable::lock(path)?);
        let mut members = members(path)?;
        let number = (1..=254).find(|number| !members.contains_key(number));
        let number = number.context("it has 254 machines already")?;
        let name = name.clone().map_or(format!("node{number}"), |name| name.0);
        ensure!(
            !members.values().any(|other| *other == name),
            "a machine named {name} is running on it: give another --name"
        );
        let mut claim = File::create(inside(&folder, &format!("{number}.name")))?;
        flock(&claim, FlockOperation::NonBlockingLockExclusive)?;
        claim.write_all(name.as_bytes())?;
        let socket = inside(&folder, &format!("{number}.socket"));
        // It is an earlier member's, if it is there.
        let _ = fs::remove_file(&socket);
        let socket = UnixDatagram::bind(socket)?;
        socket.set_write_timeout(Some(CONGESTION))?;
        members.insert(number, name.clone());
        Ok(Self {
            folder,
            number,
            _claim: claim,
            socket,
            members: Mutex::new(members),
            name,
        })
    }

    fn members(&self) -> std::sync::MutexGuard<'_, Members> {
        self.members.lock().expect("no holder panics")
    }

    pub fn card(&self) -> Card {
        Card {
            mac: format!("52:54:00:00:03:{:02x}", self.number),
            address: address(self.number),
            members: hosts(&self.members()),
        }
    }

    /// Passes on the guest's frames. QEMU puts each one's length before it.
    fn send(&self, cable: &UnixStream) -> io::Result<()> {
        let (mut cable, mut buffer) = (BufReader::new(cable), vec![0; LONGEST_FRAME]);
        loop {
            let mut length = [0; 4];
            cable.read_exact(&mut length)?;
            let frame = buffer.get_mut(..u32::from_be_bytes(length) as usize);
            let frame = frame.ok_or(io::ErrorKind::InvalidData)?;
            cable.read_exact(frame)?;
            let receivers = match *frame {
                [first, _, _, _, _, last, ..] if first & 1 == 0 => vec![last],
                _ => self.members().keys().copied().collect(),
            };
            for number in receivers.into_iter().filter(|it| *it != self.number) {
                // Ethernet may lose a frame.
                let _ =
                    (self.socket).send_to(frame, inside(&self.folder, &format!("{number}.socket")));
            }
        }
    }

    fn receive(&self, mut cable: &UnixStream) -> io::Result<()> {
        let mut buffer = vec![0; 4 + LONGEST_FRAME];
        loop {
            let length =
                rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, &mut buffer[4..]))?;
            buffer[..4].copy_from_slice(&(length as u32).to_be_bytes());
            cable.write_all(&buffer[..4 + length])?;
        }
    }

    fn watch(&self, changed: impl Fn(String)) -> Result<()> {
        let folder = inside(&self.folder, ".");
        loop {
            thread::sleep(CENSUS);
            let now = durable::lock(&folder).map(|_lock| members(&folder))??;
            if std::mem::replace(&mut *self.members(), now.clone()) != now {
                changed(hosts(&now));
            }
        }
    }

    /// Starts to carry frames, and gives QEMU's end. `changed` gets each new list of members.
    pub fn connect(self, changed: impl Fn(String) + Send + 'static) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let shared = Arc::new((self, ours));
        let (sender, receiver) = (Arc::clone(&shared), Arc::clone(&shared));
        thread::spawn(move || sender.0.send(&sender.1));
        thread::spawn(move || receiver.0.receive(&receiver.1));
        thread::spawn(move || shared.0.watch(changed));
        Ok(theirs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_and_an_address_are_one_running_machines() {
        let top = tempfile::tempdir().unwrap();
        let join = |name: &str| Member::join_in(top.path(), &name.parse().ok());
        let (first, second) = (join("Alpha").unwrap(), join("").unwrap());
        assert_eq!(second.card().members, "10.0.3.1 alpha\n10.0.3.2 node2\n");
        assert!(join("alpha").is_err());
        drop(first);
        let third = join("beta").unwrap();
        assert_eq!(third.card().members, "10.0.3.1 beta\n10.0.3.2 node2\n");
    }

    #[test]
    fn a_name_is_no_path_and_no_address() {
        for text in ["", "..", "a/b", "a b", "a\n", "1", "-a", &"a".repeat(64)] {
            assert!(text.parse::<Label>().is_err(), "{text}");
        }
    }
}
