//! The leaves that `EGETKEY` reached lately. Walking both trees takes 35 derivations, and a key from
//! their leaves takes one.

use spin::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::seal::{Leaves, Scope};

const ENTRIES: usize = 32;

/// All that a pair of leaves depends on.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Path {
    /// The digest of the roots in force.
    pub fleet: [u8; 12],
    pub scope: Scope,
    /// The CPUSVN whose root serves if no inherited key does.
    pub root: [u8; 16],
    pub isvsvn: u16,
    pub configsvn: u16,
}

#[derive(Default)]
pub(super) struct Recent([Mutex<Option<(Path, Leaves)>>; ENTRIES]);

impl Recent {
    fn entry(&self, path: &Path) -> &Mutex<Option<(Path, Leaves)>> {
        let words = path.as_bytes().chunks_exact(8);
        let mixed = words.fold(0u64, |mixed, word| {
            mixed.rotate_left(7) ^ u64::read_from_bytes(word).unwrap_or(0)
        });
        // A prime takes every bit into account.
        &self.0[(mixed % 1021) as usize % ENTRIES]
    }

    pub fn get(&self, path: &Path) -> Option<Leaves> {
        let entry = self.entry(path).lock();
        let (known, leaves) = entry.as_ref()?;
        (known.as_bytes() == path.as_bytes()).then(|| leaves.clone())
    }

    pub fn put(&self, path: Path, leaves: Leaves) {
        let mut entry = self.entry(&path).lock();
        *entry = Some((path, leaves));
    }
}
