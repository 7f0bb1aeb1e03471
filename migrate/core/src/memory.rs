//! Making sure that a dump or a restore has the memory that it needs, so that no program is killed.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use procfs::{Current, Meminfo};
use rustix::fs::{FlockOperation, flock};

use crate::journal::{Journal, Note};

/// The memory for CRIU itself and the small images.
pub const WORKING_MEMORY: u64 = 24 << 20;
/// The bytes that a migration or a restore is still going to take.
const RESERVED: Note<u64> = Note::new("reserved");

/// Returns the bytes of memory that can be used without a program being killed.
pub fn available() -> Result<u64> {
    let available = Meminfo::current().ok().and_then(|info| info.mem_available);
    available.context("cannot read /proc/meminfo")
}

/// Sets `bytes` aside for this journal, in place of what it had, out of what other journals have
/// not. `purpose` begins the refusal.
pub fn reserve(journal: &Journal, bytes: u64, purpose: &str) -> Result<()> {
    let lock = File::open(&journal.machine.journals)?;
    rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    let mut others = 0_u64;
    for other in Journal::all(&journal.machine)? {
        if other.id != journal.id {
            others = others.saturating_add(other.read(RESERVED)?.unwrap_or_default());
        }
    }
    let room = available()?.saturating_sub(others);
    ensure!(
        bytes <= room,
        "{purpose} needs {} MiB of memory, and {} MiB are free: free some{}",
        bytes.div_ceil(1 << 20),
        room >> 20,
        match others {
            0 => "",
            _ => ", or let the others in `nestedsgx migrate --status` end",
        }
    );
    journal.write(RESERVED, &bytes)
}

/// Fails if taking in more images would leave too little memory. The program may have grown since
/// the reservation, and so may others.
pub fn check_room_for_images() -> Result<()> {
    let room = available()?;
    ensure!(
        room >= WORKING_MEMORY,
        "the program's images have left only {} MiB of memory free: free some",
        room >> 20
    );
    Ok(())
}
