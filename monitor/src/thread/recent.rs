//! The pages that a vCPU's last entry and exit looked up, and found to be in order.
//!
//! Whatever could change such a finding needs the enclave's write lock, which ends the lease that
//! these belong to. Only places are kept. What a page holds is read and checked each time.

use super::ssa::FramePages;
use crate::error::Fault;
use crate::memory::epcm::Pinnable;
use crate::memory::view::ViewId;
use crate::platform::PrivateAddress;

/// A TCS, as one process has it mapped.
#[derive(Clone, Copy)]
pub(super) struct MappedTcs {
    pub view: ViewId,
    /// The view's shadow table.
    pub root: PrivateAddress,
    pub tcs: Pinnable,
}

#[derive(Default)]
pub(crate) struct Recent {
    /// By space and address.
    pub(super) tcs: Last<(u64, u64), MappedTcs>,
    /// By view and address.
    pub(super) ssa: Last<(ViewId, u64), FramePages>,
    /// The frame of a page of code, by the page's address.
    pub(super) code: Last<u64, PrivateAddress>,
}

pub(super) struct Last<K, V>(Option<(K, V)>);

impl<K, V> Default for Last<K, V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Copy + PartialEq, V> Last<K, V> {
    #[inline(always)]
    pub fn or_find(
        &mut self,
        key: K,
        find: impl FnOnce(K) -> Result<V, Fault>,
    ) -> Result<&V, Fault> {
        if self.0.as_ref().is_none_or(|(last, _)| *last != key) {
            self.renew(key, find)?;
        }
        Ok(&self.0.as_ref().expect("it was there, or is now").1)
    }

    #[cold]
    #[inline(never)]
    fn renew(&mut self, key: K, find: impl FnOnce(K) -> Result<V, Fault>) -> Result<(), Fault> {
        find(key).map(|value| self.0 = Some((key, value)))
    }
}
