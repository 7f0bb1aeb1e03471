//! A folder for each unfinished migration. Like the sessions, it does not outlive the machine.

use std::fmt;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use nestedsgx_abi::protocol::migration::state;
use nestedsgx_durable::{create_folder, replace};
use rustix::fs::{FlockOperation, flock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::Session;
use crate::holder::Holder;

pub const ROOT: &str = "/run/nestedsgx/migrations";
/// A journal of a later version is refused, because it may have notes that we would pass over.
const VERSION: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Id(u64);

impl Id {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 8];
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
        Ok(Self(u64::from_ne_bytes(bytes)))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16).map(Self);
        id.or(Err("an ID is 16 hex digits, as --status shows"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Source,
    Destination,
}

#[derive(Deserialize, Serialize)]
pub struct Record {
    version: u32,
    pub role: Role,
    pub peer: String,
    pub hello: Vec<u8>,
    holder: Holder,
}

pub struct Journal {
    pub id: Id,
    pub folder: PathBuf,
}

impl Journal {
    pub fn at(id: Id) -> Self {
        let folder = Path::new(ROOT).join(id.to_string());
        Self { id, folder }
    }

    /// Opens a session, and starts its holder.
    pub fn begin(&self, role: Role, peer: &str) -> Result<()> {
        let (session, hello) = Session::open(role)?;
        create_folder(&self.folder)?;
        let record = Record {
            version: VERSION,
            role,
            peer: peer.into(),
            hello,
            holder: Holder::start(session)?,
        };
        self.note("record", &record)
            .inspect_err(|_| record.holder.stop())
    }

    pub fn note(&self, name: &str, value: &impl Serialize) -> Result<()> {
        replace(&self.folder, name, &serde_json::to_vec(value)?)
    }

    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        match fs::read(self.folder.join(name)) {
            Ok(bytes) => Ok(Some(serde_json::from_slice(&bytes)?)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {ROOT}")),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    pub fn record(&self) -> Result<Record> {
        let record: Option<Record> = self.recall("record")?;
        let record = record.ok_or_else(|| anyhow!("there is no migration {} here", self.id))?;
        ensure!(
            record.version <= VERSION,
            "a later release of nestedsgx began migration {}",
            self.id
        );
        Ok(record)
    }

    pub fn session(&self) -> Result<Session> {
        self.record()?.holder.session()
    }

    pub fn forget(&self, name: &str) -> Result<()> {
        if self.has(name) {
            fs::remove_file(self.folder.join(name))?;
        }
        Ok(())
    }

    /// Keeps others from working on the migration until the file is dropped.
    pub fn lock(&self, wait: bool) -> Result<File> {
        self.record()?;
        let folder = File::open(&self.folder)?;
        let how = match wait {
            true => FlockOperation::LockExclusive,
            false => FlockOperation::NonBlockingLockExclusive,
        };
        rustix::io::retry_on_intr(|| flock(&folder, how))
            .map_err(|_| anyhow!("another command is working on migration {}", self.id))?;
        Ok(folder)
    }

    pub fn end(&self) -> Result<()> {
        self.record()?.holder.stop();
        Ok(fs::remove_dir_all(&self.folder)?)
    }
}

#[derive(Serialize)]
pub struct Status {
    pub id: String,
    pub role: Role,
    pub peer: String,
    pub step: &'static str,
}

/// The migrations on this machine that are under way or interrupted.
pub fn unfinished() -> Result<Vec<Status>> {
    let entries = match fs::read_dir(ROOT) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {ROOT}"))?,
    };
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let mut ids: Vec<Id> = entries.flatten().filter_map(id).collect();
    ids.sort();
    let status = |journal: Journal| {
        let Record { role, peer, .. } = journal.record().ok()?;
        let step = match journal.session().and_then(|session| session.state()) {
            Ok(state::OPENED) => "attesting",
            Ok(state::VERIFIED) => "preparing",
            Ok(state::FROZEN) => "paused",
            Ok(_) => "committed",
            Err(_) => "lost",
        };
        let id = journal.id.to_string();
        Some(Status {
            id,
            role,
            peer,
            step,
        })
    };
    Ok(ids
        .into_iter()
        .map(Journal::at)
        .filter_map(status)
        .collect())
}

pub fn role(id: Id) -> Result<Role> {
    Ok(Journal::at(id).record()?.role)
}
