//! The files that `make` and `make install` put in `lib/nestedsgx`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

pub const CURE: &str = "run `make`, or `make install` again; or install the packages nestedsgx-firmware and nestedsgx-simulator";

/// One of those files.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub role: &'static str,
    pub name: &'a str,
}

pub const fn part<'a>(role: &'static str, name: &'a str) -> Part<'a> {
    Part { role, name }
}

pub const SIMULATOR: Part = part("simulator", "snp-sim");
pub const FIRMWARE: Part = part("firmware", "svsm.igvm");
pub const KERNEL: Part = part("kernel", "vmlinuz");
pub const INIT: Part = part("init", "init");
pub const DRIVER: Part = part("driver", "nestedsgx.ko");
/// Lines of a group's name and a path under `modules/`, each module after those that it needs.
pub const MODULE_LIST: Part = part("modules", "modules/boot.list");
/// Every part that a run needs.
pub const PARTS: [Part; 6] = [SIMULATOR, FIRMWARE, KERNEL, INIT, DRIVER, MODULE_LIST];

/// The running command, and the files beside it.
pub struct Installation {
    pub command: PathBuf,
    pub directory: PathBuf,
}

impl Installation {
    pub fn locate() -> Result<Self> {
        let command = std::env::current_exe().context("cannot find our own executable")?;
        let prefix = command.ancestors().nth(2).unwrap_or("/".as_ref());
        Ok(Self {
            directory: prefix.join("lib/nestedsgx"),
            command,
        })
    }

    pub(crate) fn open(&self, Part { role, name }: Part) -> Result<File> {
        let path = self.directory.join(name);
        File::open(&path).map_err(|error| {
            anyhow!(
                "cannot open the {role} file {}: {error}; {CURE}",
                path.display()
            )
        })
    }
}
