//! The file `machine.json`, which records what the keys of a state folder depend on.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::RESTORE;
use crate::binding::Binding;
use crate::durable;

pub const FILE: &str = "machine.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    /// One, or none in a folder that began as version 1.
    pub bindings: Vec<Binding>,
    pub version_1: Option<Version1>,
}

/// What is assumed of a folder that began as version 1.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Version1 {
    #[serde(with = "hex")]
    pub sealed_by: [u8; 48],
    /// The guests' folders that have been made in it.
    #[serde(default)]
    pub guests: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored<R> {
    keys: R,
    #[serde(with = "hex")]
    checksum: [u8; 32],
}

impl Record {
    /// Covers the chip too, because any 32 bytes would pass for one.
    fn checksum(&self, chip: &[u8]) -> [u8; 32] {
        let mut digest = Sha256::new_with_prefix(chip);
        for binding in &self.bindings {
            digest.update(binding.digest());
        }
        if let Some(assumed) = &self.version_1 {
            digest.update(assumed.sealed_by);
            digest.update(assumed.guests.join("/"));
        }
        digest.finalize().into()
    }

    pub fn read(directory: &Path, chip: &[u8]) -> Result<Self> {
        let stored: Stored<Self> = serde_json::from_str(&super::text(directory, FILE)?)
            .map_err(|error| anyhow!("its `{FILE}` is damaged ({error}): {RESTORE}"))?;
        ensure!(
            stored.checksum == stored.keys.checksum(chip),
            "its `chip` or its `{FILE}` has changed, or is another machine's: {RESTORE}"
        );
        Ok(stored.keys)
    }

    pub fn write(&self, directory: &Path, chip: &[u8]) -> Result<()> {
        let stored = Stored {
            keys: self,
            checksum: self.checksum(chip),
        };
        let text = serde_json::to_string_pretty(&stored)? + "\n";
        durable::replace(directory, FILE, text.as_bytes())
    }
}
