//! What becomes of a program's monotonic clocks.
//!
//! CRIU lets them go on from where they were, in a time namespace. There the kernel's clock page,
//! `[vvar]`, always looks as if it were being updated, which the vDSO understands. An enclave that
//! reads the page itself would wait for ever, so its program gets the destination's clocks.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::driver::PAGE;
use crate::process::Process;

/// How long a restore waits for this machine's clock to catch up with the source's.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// How much of each file's static data, and of the executable, is searched.
const MAX_SEARCH: u64 = 32 << 20;
/// The end of the pattern with which the host of Edgeless RT and EGo finds the page for its enclave.
const EDGELESS_PATTERN: &[u8] = br" +\[vvar]";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Clocks {
    /// They go on from where they were.
    #[default]
    Continue,
    /// They are the destination's, which must have come as far as this.
    NotBefore(Duration),
    /// They are the destination's, by the operator's choice, and may jump either way.
    Destination,
}

fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

impl Clocks {
    /// Chooses for these processes.
    pub fn of(processes: &[Process]) -> Self {
        let reads = |&process: &Process| reads_clock_page(process).unwrap_or(false);
        match processes.iter().any(reads) {
            true => Self::NotBefore(now()),
            false => Self::Continue,
        }
    }

    /// Returns the same choice, for a program that has run until now.
    pub fn until_now(self) -> Self {
        match self {
            Self::NotBefore(_) => Self::NotBefore(now()),
            other => other,
        }
    }

    fn lag(self) -> Duration {
        match self {
            Self::NotBefore(then) => then.saturating_sub(now()),
            _ => Duration::ZERO,
        }
    }

    /// Fails if the program's clocks would go back on this machine.
    pub fn check(self) -> Result<()> {
        let lag = self.lag();
        ensure!(
            lag <= MAX_WAIT,
            "the program reads the kernel's clock page, so it gets this machine's monotonic clock, \
             which is {} s behind its own: use a machine that has been up for longer, or give \
             --destination-clocks to let it jump back",
            lag.as_secs()
        );
        Ok(())
    }

    /// Prepares the images in `folder` for a restore.
    pub(crate) fn prepare(self, folder: &Path) -> Result<()> {
        let image = folder.join("timens-0.img");
        if self != Self::Continue && image.exists() {
            self.check()?;
            std::thread::sleep(self.lag());
            // Without it, CRIU makes no time namespace.
            fs::remove_file(image)?;
        }
        Ok(())
    }
}

/// Whether a process shows that it hands the clock page to an enclave. The enclave cannot be asked.
fn reads_clock_page(process: Process) -> Option<bool> {
    if process.has_own_namespace("time") {
        return Some(false);
    }
    let maps = process.read::<MemoryMaps>("maps")?.0;
    let page = maps.iter().find(|map| map.pathname == MMapPath::Vvar)?;
    Some(
        keeps_pointer_into(process, &maps, page.address.0)?
            || contains(File::open(process.path("exe")).ok()?, EDGELESS_PATTERN)?,
    )
}

/// Searches only static data, since the vDSO leaves such pointers on stacks, which may be anywhere
/// else. The page's own address does not count: a loader notes it, to keep clear of it.
fn keeps_pointer_into(process: Process, maps: &[MemoryMap], page: u64) -> Option<bool> {
    let memory = File::open(process.path("mem")).ok()?;
    let is_data = |map: &MemoryMap| {
        map.perms
            .contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
    };
    let is_of_file = |map: &MemoryMap| is_data(map) && matches!(map.pathname, MMapPath::Path(_));
    let mut block = vec![0; 1 << 16];
    for (before, map) in maps.iter().zip(&maps[1..]) {
        let is_bss = is_of_file(before)
            && before.address.1 == map.address.0
            && map.pathname == MMapPath::Anonymous;
        if !(is_of_file(map) || is_bss && is_data(map)) {
            continue;
        }
        let (start, end) = map.address;
        for at in (start..end.min(start + MAX_SEARCH)).step_by(block.len()) {
            let length = block.len().min((end - at) as usize);
            let length = memory.read_at(&mut block[..length], at).unwrap_or(0);
            let is_inside = |word: &[u8]| {
                word.try_into()
                    .is_ok_and(|word| (page + 1..page + PAGE).contains(&u64::from_ne_bytes(word)))
            };
            if block[..length].chunks(8).any(is_inside) {
                return Some(true);
            }
        }
    }
    Some(false)
}

fn contains(file: impl Read, pattern: &[u8]) -> Option<bool> {
    let (mut file, mut block) = (file.take(MAX_SEARCH), Vec::new());
    while (&mut file).take(1 << 18).read_to_end(&mut block).ok()? > 0 {
        if memchr::memmem::find(&block, pattern).is_some() {
            return Some(true);
        }
        block.drain(..block.len().saturating_sub(pattern.len()));
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_would_go_back_is_refused_unless_it_is_allowed_to() {
        assert!(Clocks::NotBefore(now()).check().is_ok());
        let error = Clocks::NotBefore(now() + 1000 * MAX_WAIT)
            .check()
            .unwrap_err();
        assert!(error.to_string().contains("--destination-clocks"));
        assert!(Clocks::Destination.check().is_ok());
    }

    #[test]
    fn a_pattern_is_found_across_two_blocks() {
        let mut bytes = vec![0; (1 << 18) - 3];
        assert_eq!(contains(&bytes[..], EDGELESS_PATTERN), Some(false));
        bytes.extend(br"00:00 0 +\[vvar]".split_at(7).1);
        assert_eq!(contains(&bytes[..], EDGELESS_PATTERN), Some(true));
    }
}
