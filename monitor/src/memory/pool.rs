//! A pool of 4 KiB frames. All that the guest can make the monitor keep comes from a pool, so
//! running out is an error for one call, and the firmware's heap is never at stake.

use crate::platform::{Platform, PrivateAddress};
use crate::{Refusal, Region};
use nestedsgx_abi::sgx::PAGE_SIZE;
use spin::Mutex;

pub(crate) struct Pool {
    frames: u64,
    when_empty: Refusal,
    free: Mutex<Free>,
}

struct Free {
    /// The frames from here on were never handed out.
    fresh: u64,
    /// A list through the first word of each frame.
    returned: u64,
    returned_count: u64,
    count: u64,
}

impl Pool {
    pub fn new(region: Region, when_empty: Refusal) -> Self {
        let frames = region.bytes / PAGE_SIZE;
        let free = Free {
            fresh: region.start,
            returned: 0,
            returned_count: 0,
            count: frames,
        };
        Self {
            frames,
            when_empty,
            free: Mutex::new(free),
        }
    }

    pub const fn frames(&self) -> u64 {
        self.frames
    }

    pub fn free_frames(&self) -> u64 {
        self.free.lock().count
    }

    pub fn take_zeroed(&self, platform: &impl Platform) -> Result<PrivateAddress, Refusal> {
        let frame = self.take(platform)?;
        platform.zero_page(frame);
        Ok(frame)
    }

    pub fn take_filled(
        &self,
        platform: &impl Platform,
        content: &[u8; PAGE_SIZE as usize],
    ) -> Result<PrivateAddress, Refusal> {
        let frame = self.take(platform)?;
        platform.write(frame, content);
        Ok(frame)
    }

    fn take(&self, platform: &impl Platform) -> Result<PrivateAddress, Refusal> {
        let mut free = self.free.lock();
        free.count = free.count.checked_sub(1).ok_or(self.when_empty)?;
        if free.returned_count == 0 {
            let frame = PrivateAddress(free.fresh);
            free.fresh += PAGE_SIZE;
            return Ok(frame);
        }
        let frame = PrivateAddress(free.returned);
        free.returned = platform.load(frame);
        free.returned_count -= 1;
        Ok(frame)
    }

    /// Only a [`Shootdown`](super::shootdown::Shootdown) calls this, once no TLB can reach the
    /// frame.
    pub(super) fn give_back(&self, platform: &impl Platform, frame: PrivateAddress) {
        platform.zero_page(frame);
        let mut free = self.free.lock();
        platform.store(frame, free.returned);
        free.returned = frame.0;
        free.returned_count += 1;
        free.count += 1;
    }
}
