//! Enclave access control: what the process's mapping and the EPCM allow together, for the
//! processor's accesses (through the shadow table) and for the monitor's on a thread's behalf.

use super::epcm::Page;
use super::shootdown::Shootdown;
use super::view::View;
use super::{USER_END, process, pte};
use crate::Machine;
use crate::enclave::Enclave;
use crate::error::{Fault, require};
use crate::platform::{Platform, PrivateAddress};
use nestedsgx_abi::protocol::{need, page_fault};
use nestedsgx_abi::sgx::{PAGE_SIZE, SecInfoFlags};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Fetch,
}

impl Access {
    pub const fn of_error_code(code: u32) -> Self {
        if code & page_fault::FETCH != 0 {
            Self::Fetch
        } else if code & page_fault::WRITE != 0 {
            Self::Write
        } else {
            Self::Read
        }
    }

    pub const fn error_code(self) -> u32 {
        match self {
            Self::Read => 0,
            Self::Write => page_fault::WRITE,
            Self::Fetch => page_fault::FETCH,
        }
    }

    pub const fn permission(self) -> SecInfoFlags {
        match self {
            Self::Read => SecInfoFlags::R,
            Self::Write => SecInfoFlags::W,
            Self::Fetch => SecInfoFlags::X,
        }
    }
}

/// One access to an enclave's page that the process's mapping allows. The EPCM has yet to judge.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub page: Page,
    address: u64,
    access: Access,
    mapping: SecInfoFlags,
}

impl Target {
    /// Looks past the process's mapping, as for an instruction that was already fetched.
    pub fn unmapped(
        platform: &impl Platform,
        enclave: &Enclave,
        address: u64,
        access: Access,
    ) -> Result<Self, Fault> {
        Self::new(platform, enclave, address, access, SecInfoFlags::RWX)
    }

    /// `view` is `None` where the process has granted nothing yet.
    pub fn mapped<P: Platform>(
        platform: &P,
        enclave: &Enclave,
        view: Option<View<P>>,
        address: u64,
        access: Access,
    ) -> Result<Self, Fault> {
        let mapping = view
            .and_then(|view| view.granted(address / PAGE_SIZE))
            .ok_or(Fault::page(address, access.error_code(), need::GRANT));
        if !enclave.contains(address) {
            return Err(epcm_fault(address, access));
        }
        Self::new(platform, enclave, address, access, mapping?)
    }

    fn new(
        platform: &impl Platform,
        enclave: &Enclave,
        address: u64,
        access: Access,
        mut mapping: SecInfoFlags,
    ) -> Result<Self, Fault> {
        let fault = |code: u32, need: u32| Fault::page(address, access.error_code() | code, need);
        // As in a page table, whatever is mapped can be read.
        mapping.set(SecInfoFlags::R, !mapping.is_empty());
        let number = address.wrapping_sub(enclave.base) / PAGE_SIZE;
        let page = Page::find(platform, enclave.epcm, number);
        if !mapping.contains(access.permission()) {
            let present = page.is_some() && !mapping.is_empty();
            return Err(fault(u32::from(present), need::NOTHING));
        }
        if access == Access::Write {
            enclave.note_write(platform, number);
        }
        Ok(Self {
            page: page.ok_or(fault(0, need::ENCLAVE_PAGE))?,
            address,
            access,
            mapping,
        })
    }

    /// Raises the EPCM's page fault unless `condition` holds.
    pub fn check(self, condition: bool) -> Result<Self, Fault> {
        require(condition, epcm_fault(self.address, self.access)).map(|()| self)
    }

    /// The EPCM's check for an ordinary access.
    pub fn permitted(self) -> Result<Self, Fault> {
        self.check(self.page.permissions().contains(self.access.permission()))
    }

    /// The check that the processor makes of a data access against the page's protection key.
    pub fn unlocked(self, pkru: u32) -> Result<Self, Fault> {
        let closing = if self.access == Access::Write { 3 } else { 1 };
        let code = self.access.error_code() | page_fault::PRESENT | page_fault::KEY;
        let fault = Fault::page(self.address, code, need::NOTHING);
        require(pkru >> (2 * self.page.key()) & closing == 0, fault).map(|()| self)
    }

    /// Where the addressed byte lies. It stays there while the enclave's lock is held.
    pub fn resident(self) -> Result<PrivateAddress, Fault> {
        let fault = Fault::page(self.address, self.access.error_code(), need::ENCLAVE_PAGE);
        Ok(self
            .page
            .frame()
            .ok_or(fault)?
            .plus(self.address % PAGE_SIZE))
    }

    fn shadow_entry(self) -> Result<u64, Fault> {
        let frame = self.permitted()?.resident()?.0 & pte::ADDRESS;
        let allowed = self.page.permissions() & self.mapping;
        let mut entry = frame | pte::USER | self.page.key() << pte::KEY_SHIFT;
        if allowed.contains(SecInfoFlags::W) {
            entry |= pte::WRITABLE;
        }
        if !allowed.contains(SecInfoFlags::X) {
            entry |= pte::NO_EXECUTE;
        }
        Ok(entry)
    }
}

const fn epcm_fault(address: u64, access: Access) -> Fault {
    let code = access.error_code() | page_fault::PRESENT | page_fault::SGX;
    Fault::page(address, code, need::NOTHING)
}

/// The shadow pool is empty. The access may be tried again once some tables are reclaimed.
pub(crate) struct NoShadowTable;

impl<P: Platform> Machine<'_, P> {
    /// Serves a page fault from ring 3 by adding an entry to the shadow table.
    ///
    /// The write lock, held from the check that the guest owns a page until its entry is stored,
    /// is what lets [`Monitor::forget_guest_pages`](crate::Monitor) find every such entry.
    pub(crate) fn fill(
        self,
        enclave: &mut Enclave,
        view: View<P>,
        address: u64,
        access: Access,
    ) -> Result<Result<(), NoShadowTable>, Fault> {
        let platform = self.platform;
        let page = address / PAGE_SIZE;
        let entry = if enclave.contains(address) {
            let target = Target::mapped(platform, enclave, Some(view), address, access)?;
            match enclave.is_watched(platform, target.page.number) {
                false => target.shadow_entry()?,
                true => target.shadow_entry()? & !pte::WRITABLE,
            }
        } else {
            require(access != Access::Fetch, Fault::GP)?;
            let fault = |code: u32| Fault::page(address, access.error_code() | code, need::NOTHING);
            require(address < USER_END, fault(0))?;
            let entry = process::shadow_entry(platform, view.space(), address, access)?;
            // PKRU then speaks of the enclave's keys, and cannot say what the process's allow.
            let foreign_key = entry & pte::KEY != 0 && enclave.keys.is_enabled();
            require(!foreign_key, fault(page_fault::PRESENT | page_fault::KEY))?;
            view.note_process_page(page);
            entry
        };
        let entry = entry | platform.encryption_mask() | pte::PRESENT | pte::ACCESSED | pte::DIRTY;

        let Ok(at) = view.shadow().reach(platform, &self.monitor.shadows, page) else {
            return Ok(Err(NoShadowTable));
        };
        // An entry that only gains write access may linger in a TLB: it faults again, harmlessly.
        match platform.load(at) {
            old if old != 0 && (old | entry & (pte::WRITABLE | pte::ACCESSED)) != entry => {
                Shootdown::new(platform).replace(at, entry);
            }
            _ => platform.store(at, entry),
        }
        Ok(Ok(()))
    }
}
