//! The one way in which a translation ends or a frame is freed.

use super::pool::Pool;
use crate::platform::{Platform, PrivateAddress};

/// Gathers changes to shadow tables. When it is dropped it flushes every TLB, and only then
/// scrubs and frees the frames that it was given.
///
/// It must be dropped before the enclave's lock is. Then whoever holds that lock knows that a
/// page which no shadow table maps is in no TLB either.
pub(crate) struct Shootdown<'a, P: Platform> {
    platform: &'a P,
    stale: bool,
    retired: [Option<(&'a Pool, PrivateAddress)>; 64],
    count: usize,
}

impl<'a, P: Platform> Shootdown<'a, P> {
    pub const fn new(platform: &'a P) -> Self {
        Self {
            platform,
            stale: false,
            retired: [None; 64],
            count: 0,
        }
    }

    /// Changes an entry of a shadow table that may have been present.
    pub fn replace(&mut self, entry: PrivateAddress, value: u64) {
        self.platform.store(entry, value);
        self.stale = true;
    }

    /// Nothing may point to the frame any more.
    pub fn retire(&mut self, pool: &'a Pool, frame: PrivateAddress) {
        if self.count == self.retired.len() {
            self.complete();
        }
        self.retired[self.count] = Some((pool, frame));
        self.count += 1;
    }

    pub fn complete(&mut self) {
        if core::mem::take(&mut self.stale) {
            self.platform.flush_tlbs();
        }
        let count = core::mem::take(&mut self.count);
        for &(pool, frame) in self.retired[..count].iter().flatten() {
            pool.give_back(self.platform, frame);
        }
    }
}

impl<P: Platform> Drop for Shootdown<'_, P> {
    fn drop(&mut self) {
        self.complete();
    }
}
