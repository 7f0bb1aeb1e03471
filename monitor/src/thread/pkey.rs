//! Protection keys inside an enclave.
//!
//! The processor enforces them, from the key in each shadow entry and the thread's PKRU. The
//! monitor's part is to keep PKRU out of the application's hands while keys are enabled.

use super::Thread;
use crate::enclave::Enclave;
use crate::error::require;
use crate::memory::epcm::Page;
use crate::memory::shootdown::Shootdown;
use crate::platform::Platform;
use core::ops::Range;
use nestedsgx_abi::sgx::pkey::{self, EBUSY, EINVAL, ENOMEM, ENOSPC, EPERM};
use nestedsgx_abi::sgx::{PAGE_SIZE, PageType, Registers};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Every key but 0 denies access.
const CLOSED: u32 = 0x5555_5554;
const RIGHTS: u64 = pkey::DISABLE_ACCESS | pkey::DISABLE_WRITE;
const EVERY_PAGE: Range<u64> = 0..u64::MAX;

/// A thread's PKRU, as kept in its TCS and its SSA frames.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Rights {
    pub pkru: u32,
    /// Zero if keys were not enabled, in which case the application chose `pkru`.
    pub generation: u32,
}

pub(crate) struct ProtectionKeys {
    /// A bit for each key. That of key 0 is set while keys are enabled.
    allocated: u16,
    /// Counts the times that keys were enabled, so that rights from before do not come back.
    generation: u32,
}

impl ProtectionKeys {
    pub const fn new() -> Self {
        Self {
            allocated: 0,
            generation: 0,
        }
    }

    pub const fn to_parts(&self) -> (u16, u32) {
        (self.allocated, self.generation)
    }

    pub const fn from_parts(allocated: u16, generation: u32) -> Self {
        Self {
            allocated,
            generation,
        }
    }

    pub const fn is_enabled(&self) -> bool {
        self.allocated != 0
    }

    #[inline(always)]
    pub fn at_entry(&self, of_ssa: Option<Rights>, of_tcs: Rights, outside: u32) -> Rights {
        if self.is_enabled() {
            return self.latest([of_ssa, Some(of_tcs)]);
        }
        let without_keys = of_ssa.filter(|rights| rights.generation == 0);
        without_keys.unwrap_or(Rights {
            pkru: outside,
            generation: 0,
        })
    }

    /// The first of these that speaks of the present keys.
    #[cold]
    #[inline(never)]
    fn latest(&self, kept: [Option<Rights>; 2]) -> Rights {
        let generation = self.generation;
        let mut kept = kept.into_iter().flatten();
        kept.find(|rights| rights.generation == generation)
            .unwrap_or(Rights {
                pkru: CLOSED,
                generation,
            })
    }

    fn check(&self, key: u64) -> Result<u64, i64> {
        require(key < 16 && self.allocated >> key & 1 == 1, EINVAL).map(|()| key)
    }
}

impl<P: Platform> Thread<'_, P> {
    pub(super) fn protection_key(&mut self, enclave: &mut Enclave, leaf: u32) -> Result<u64, i64> {
        let Registers { rbx, rcx, rdx, .. } = self.context.registers;
        if leaf == pkey::ENABLE && !enclave.keys.is_enabled() {
            // Another thread would go on with the PKRU that the application gave it.
            require(enclave.threads(self.machine.platform) == 1, EBUSY)?;
            let generation = enclave.keys.generation.checked_add(1).ok_or(ENOSPC)?;
            enclave.keys = ProtectionKeys {
                allocated: 1,
                generation,
            };
            // Entries for the process's pages carry the process's keys.
            self.machine.drop_shadows(enclave);
        }
        require(enclave.keys.is_enabled(), EPERM)?;
        if self.key_generation != enclave.keys.generation {
            self.key_generation = enclave.keys.generation;
            self.context.pkru = CLOSED;
        }
        match leaf {
            pkey::DISABLE => {
                self.retag(enclave, EVERY_PAGE, 0, |_| true);
                enclave.keys.allocated = 0;
                self.key_generation = 0;
                self.context.pkru = self.outside.pkru;
            }
            pkey::ALLOC => {
                let key = u64::from(enclave.keys.allocated.trailing_ones());
                require(key < 16, ENOSPC)?;
                self.set_rights(key, rbx)?;
                enclave.keys.allocated |= 1 << key;
                return Ok(key);
            }
            pkey::FREE => {
                require(enclave.keys.check(rbx)? != 0, EINVAL)?;
                self.retag(enclave, EVERY_PAGE, 0, |page| page.key() == rbx);
                enclave.keys.allocated &= !(1 << rbx);
            }
            pkey::SET => self.set_rights(enclave.keys.check(rbx)?, rcx)?,
            pkey::MPROTECT => {
                let key = enclave.keys.check(rdx)?;
                self.retag(enclave, self.regular_pages(enclave, rbx, rcx)?, key, |_| {
                    true
                });
            }
            _ => {}
        }
        Ok(0)
    }

    fn set_rights(&mut self, key: u64, rights: u64) -> Result<(), i64> {
        require(rights <= RIGHTS, EINVAL)?;
        let pkru = u64::from(self.context.pkru) & !(RIGHTS << (2 * key)) | rights << (2 * key);
        self.context.pkru = pkru as u32;
        Ok(())
    }

    pub(super) fn regular_pages(
        &self,
        enclave: &Enclave,
        start: u64,
        bytes: u64,
    ) -> Result<Range<u64>, i64> {
        require(start % PAGE_SIZE == 0, EINVAL)?;
        require(enclave.contains(start), ENOMEM)?;
        let first = (start - enclave.base) / PAGE_SIZE;
        let pages = first..first + bytes.div_ceil(PAGE_SIZE);
        let regular = pages.clone().all(|number| {
            Page::find(self.machine.platform, enclave.epcm, number)
                .is_some_and(|page| page.is_accepted(PageType::Reg))
        });
        require(regular, ENOMEM).map(|()| pages)
    }

    fn retag(
        &self,
        enclave: &mut Enclave,
        pages: Range<u64>,
        key: u64,
        chosen: impl Fn(Page) -> bool,
    ) {
        let platform = self.machine.platform;
        let mut shootdown = Shootdown::new(platform);
        enclave.epcm.for_each(platform, pages, |number, at, word| {
            let page = Page::from_word(number, at, word);
            if page.key() != key && chosen(page) {
                enclave.unmap(platform, &mut shootdown, page);
                page.with_key(key).store(platform);
            }
        });
    }
}
