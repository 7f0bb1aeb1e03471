//! The sealing keys that enclaves have brought along. The firmware wraps them, and we store them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use nestedsgx_quoting::Device;

use crate::journal::{make_private_folder, replace};

/// The lock keeps an older keyring from replacing a newer one.
pub struct Keyring(Mutex<PathBuf>);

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
        Ok(Self(path.into()))
    }

    pub fn save(&self) -> Result<()> {
        let path = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        replace(&path, &Device::open()?.keyring()?)
    }
}
