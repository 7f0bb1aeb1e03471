//! The sealing keys that enclaves have brought along. The firmware wraps them, and we store them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nestedsgx_quoting::Device;
use rustix::fs::{FlockOperation, flock};

use crate::journal::{make_private_folder, replace};

pub struct Keyring(PathBuf);

impl Keyring {
    /// Gives the stored keys back to the firmware. If that fails, the file must stay as it is.
    pub fn load(state: &Path) -> Result<Self> {
        make_private_folder(state)?;
        let path = state.join("keyring");
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            bytes => bytes
                .and_then(|bytes| Device::open()?.load_keyring(&bytes))
                .with_context(|| format!("cannot load the sealing keys in {}", path.display()))?,
        }
        Ok(Self(path))
    }

    pub fn save(&self) -> Result<()> {
        // The lock keeps an older keyring from replacing a newer one.
        let folder = File::open(self.0.with_file_name("."))?;
        rustix::io::retry_on_intr(|| flock(&folder, FlockOperation::LockExclusive))?;
        replace(&self.0, &Device::open()?.keyring()?)
    }
}
