//! A migration into a file, and out of it. The key service stands in for the other machine. The
//! monitor's steps, the sealed pages and CRIU's work are those of any migration.

mod archive;
mod restoring;
mod saving;
mod workplace;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use nestedsgx_abi::protocol::key_service::ArchiveKey;
use nestedsgx_keyd_protocol::{Client, Hex};
use serde::{Deserialize, Serialize};

use crate::driver::{Session, Step};
use crate::journal::Id;
use crate::{Criu, key_service};

pub use archive::{Label, inspect};
pub use restoring::{Restored, restore};
pub use saving::{Saved, save};
pub use workplace::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// The processes, their enclaves and the fleet's sealing roots.
    Backup,
    /// The sealing roots alone.
    Escrow,
}

/// What this machine and its operator bring to a backup or a restore.
pub struct Means {
    /// The chip's certificates, as [`crate::certificates::table`] takes them.
    pub certificates: Option<PathBuf>,
    service: Client,
    criu: Criu,
    watcher: fn(Id) -> Command,
}

impl Means {
    /// `watcher` gives a command that calls [`watch`] with that ID.
    pub fn new(service: Client, criu: Criu, watcher: fn(Id) -> Command) -> Self {
        Self {
            certificates: None,
            service,
            criu,
            watcher,
        }
    }

    /// Gives the file's key, and the log that the service keeps now. A restore passes its header's.
    fn unlock(&self, session: &Session, made_under: Option<Hex>) -> Result<(ArchiveKey, Hex)> {
        let petition = key_service::petition(session, self.certificates.as_deref())?;
        let granted = self.service.share(vec![petition], made_under)?;
        key_service::unlock(session, &granted.grants[0])?;
        let key = session.step(Step::ArchiveKey, &[])?;
        let key = key.try_into().ok().context("the driver gives no key")?;
        Ok((key, granted.log))
    }
}
