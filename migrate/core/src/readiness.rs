//! What can be found out before the source stops.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use procfs::{Current, Meminfo};
use serde::{Deserialize, Serialize};

use crate::driver::PAGE;
use crate::network::Network;

/// What must be there on the destination. Backups store it, so its JSON must stay readable.
#[derive(Default, Deserialize, Serialize)]
pub struct Needs {
    /// Process and thread IDs.
    pub ids: Vec<i32>,
    /// Each with its size.
    pub files: Vec<(PathBuf, u64)>,
    pub pages: u64,
    #[serde(default, rename = "ties")]
    pub network: Network,
}

/// Returns the bytes of memory that can be used without a program being killed.
pub fn available_memory() -> Result<u64> {
    let available = Meminfo::current().ok().and_then(|info| info.mem_available);
    available.context("cannot read /proc/meminfo")
}

pub fn check(needs: &Needs) -> Result<()> {
    for id in &needs.ids {
        ensure!(
            !Path::new(&format!("/proc/{id}")).exists(),
            "the process or thread ID {id} is taken: start the program in a PID namespace of its own"
        );
    }
    for (path, size) in &needs.files {
        let name = path.display();
        let file = fs::metadata(path).with_context(|| format!("the program needs {name}"))?;
        ensure!(
            file.len() == *size,
            "{name} differs from the file that the program maps"
        );
    }
    needs.network.check_destination()?;
    // Pages wait in ordinary memory until they are loaded.
    let room = available_memory()?;
    let needed = needs.pages.saturating_mul(PAGE);
    ensure!(
        needed <= room,
        "the enclaves need {} MiB of memory beside the EPC, and {} MiB are free",
        needed >> 20,
        room >> 20
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(change: fn(&mut Needs)) -> String {
        let mut needs = Needs::default();
        change(&mut needs);
        check(&needs).unwrap_err().to_string()
    }

    #[test]
    fn a_lack_of_memory_and_a_missing_or_other_file_are_named() {
        check(&Needs::default()).unwrap();
        assert!(refusal(|needs| needs.pages = 1 << 40).contains("need 4294967296 MiB"));
        let missing = refusal(|needs| needs.files.push(("src/absent".into(), 1)));
        assert_eq!(missing, "the program needs src/absent");
        let other = refusal(|needs| needs.files.push(("Cargo.toml".into(), 1)));
        assert!(other.contains("Cargo.toml differs"));
    }
}
