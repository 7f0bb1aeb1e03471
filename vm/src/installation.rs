//! The files that `make` and `make install` put in `lib/nestedsgx`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// One of those files.
#[derive(Clone, Copy)]
pub struct Part {
    pub name: &'static str,
    pub description: &'static str,
}

const fn part(name: &'static str, description: &'static str) -> Part {
    Part { name, description }
}

pub const SIMULATOR: Part = part("snp-sim", "the simulator");
pub const FIRMWARE: Part = part("svsm.igvm", "the firmware");
pub const KERNEL: Part = part("vmlinuz", "the guest's kernel");
pub const INIT: Part = part("init", "the guest's init");
pub const DRIVER: Part = part("nestedsgx.ko", "the guest's driver");
/// Lines of a group's name and a path under `modules/`, each module after those that it needs.
pub const MODULE_LIST: Part = part("modules/boot.list", "the list of the guest's modules");

/// The running command, and the files beside it.
pub struct Installation {
    pub command: PathBuf,
    pub directory: PathBuf,
}

impl Installation {
    /// Every part that a run needs.
    pub const PARTS: [Part; 6] = [SIMULATOR, FIRMWARE, KERNEL, INIT, DRIVER, MODULE_LIST];

    pub fn locate() -> Result<Self> {
        let command = std::env::current_exe().context("cannot find our own executable")?;
        let prefix = command.ancestors().nth(2).unwrap_or("/".as_ref());
        Ok(Self {
            directory: prefix.join("lib/nestedsgx"),
            command,
        })
    }

    pub fn open(&self, part: Part) -> Result<File> {
        self.open_path(part.name, part.description)
    }

    pub(crate) fn open_path(&self, name: &str, description: &str) -> Result<File> {
        let path = self.directory.join(name);
        File::open(&path).map_err(|error| {
            anyhow::anyhow!(
                "cannot open {description}, {}: {error}; `make` builds it and `make install` installs it",
                path.display()
            )
        })
    }
}
