//! Refuses a guest kernel that would otherwise end the VM without a word.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// The first that runs above an SVSM.
const OLDEST: (u32, u32) = (6, 11);

// Linux's x86 boot protocol.
const MAGIC: usize = 0x202;
const VERSION_POINTER: usize = 0x20e;
const SETUP: usize = 0x200;

fn series(start: &[u8]) -> Option<(u32, u32)> {
    let pointer = u16::from_le_bytes(*start.get(VERSION_POINTER..)?.first_chunk()?);
    let text = start.get(SETUP + usize::from(pointer)..)?;
    let mut numbers = text
        .split(|byte| !byte.is_ascii_digit())
        .map(|digits| std::str::from_utf8(digits).ok()?.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

pub fn check(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    File::open(path)?.take(128 << 10).read_to_end(&mut start)?;
    ensure!(
        start.get(MAGIC..MAGIC + 4) == Some(b"HdrS"),
        "it is not a bzImage: give the guest's /boot/vmlinuz-*"
    );
    let (major, minor) = series(&start).context("it does not say its version")?;
    ensure!(
        (major, minor) >= OLDEST,
        "it is Linux {major}.{minor}, and it takes {}.{} or later to run above an SVSM",
        OLDEST.0,
        OLDEST.1
    );
    Ok(())
}
