//! A cache of the [`SvnSecrets`] that `EGETKEY` derived lately. Walking both trees takes 35
//! derivations, and a key from the result takes one.

use spin::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::seal::{Scope, SvnSecrets};

const ENTRIES: usize = 32;

/// All that a pair of secrets depends on.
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
pub(super) struct SvnCache([Mutex<Option<(Path, SvnSecrets)>>; ENTRIES]);

impl SvnCache {
    fn entry(&self, path: &Path) -> &Mutex<Option<(Path, SvnSecrets)>> {
        let words = path.as_bytes().chunks_exact(8);
        let mixed = words.fold(0u64, |mixed, word| {
            mixed.rotate_left(7) ^ u64::read_from_bytes(word).unwrap_or(0)
        });
        // A prime takes every bit into account.
        &self.0[(mixed % 1021) as usize % ENTRIES]
    }

    pub fn get(&self, path: &Path) -> Option<SvnSecrets> {
        let entry = self.entry(path).lock();
        let (known, secrets) = entry.as_ref()?;
        (known.as_bytes() == path.as_bytes()).then(|| secrets.clone())
    }

    pub fn put(&self, path: Path, secrets: SvnSecrets) {
        let mut entry = self.entry(&path).lock();
        *entry = Some((path, secrets));
    }
}
