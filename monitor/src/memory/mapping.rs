//! Keeping shadow tables true to the processes that they follow: `GRANT`, `WITHDRAW` and
//! `RELEASE`, and the monitor's own reasons to drop entries.

use super::pte;
use super::shootdown::Shootdown;
use super::view::View;
use crate::enclave::Enclave;
use crate::error::require;
use crate::platform::{GuestAddress, Platform};
use crate::{Machine, Refusal};
use core::ops::Range;
use nestedsgx_abi::protocol::{Grant, SPACE_FIVE_LEVEL, withdraw};
use nestedsgx_abi::sgx::{ErrorCode, PAGE_SIZE, SecInfoFlags};

/// The pages that hold any of the addresses.
fn pages_of(addresses: Range<u64>) -> Range<u64> {
    if addresses.is_empty() {
        return 0..0;
    }
    addresses.start / PAGE_SIZE..addresses.end.div_ceil(PAGE_SIZE)
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The runs of pages, below and above the enclave, in which the view may map its process.
fn process_runs<P: Platform>(enclave: &Enclave, view: View<P>) -> [Range<u64>; 2] {
    let (all, own) = (view.process_pages(), enclave.linear_pages());
    [0..own.start, own.end..u64::MAX].map(|side| overlap(&all, &side))
}

impl<P: Platform> Machine<'_, P> {
    pub(crate) fn grant(self, id: u64, at: GuestAddress, space: u64) -> Result<(), Refusal> {
        let grant: Grant = self.platform.guest_value(at)?;
        let well_formed = space & !(pte::ADDRESS | SPACE_FIVE_LEVEL) == 0
            && (grant.start | grant.end) % PAGE_SIZE == 0
            && grant.permissions & !SecInfoFlags::RWX.bits() == 0;
        require(well_formed, Refusal::InvalidParameter)?;

        let slot = self.monitor.enclaves.slot(id);
        let mut enclave = slot.write(id)?;
        let pages = overlap(&pages_of(grant.start..grant.end), &enclave.linear_pages());
        require(!pages.is_empty(), Refusal::InvalidParameter)?;
        let view = match enclave.views.find(self.platform, space) {
            Some(view) => view,
            None => enclave.views.add(self, space)?,
        };
        slot.publish_spaces(self.platform, &enclave);
        view.revoke(&pages);
        view.grant(pages, SecInfoFlags::from_bits_retain(grant.permissions));
        Ok(())
    }

    pub(crate) fn withdraw(
        self,
        space: u64,
        addresses: Range<u64>,
        mode: u64,
    ) -> Result<(), Refusal> {
        require(mode <= withdraw::GRANTS, Refusal::InvalidParameter)?;
        let pages = pages_of(addresses);
        for slot in self.monitor.enclaves.seen_from(Some(space)) {
            let enclave = slot.lock();
            let Some(view) = enclave.views.find(self.platform, space) else {
                continue;
            };
            let mut shootdown = Shootdown::new(self.platform);
            for run in process_runs(&enclave, view) {
                view.unmap(&mut shootdown, overlap(&run, &pages));
            }
            let own = overlap(&enclave.linear_pages(), &pages);
            if mode == withdraw::GRANTS && !own.is_empty() {
                view.revoke(&own);
                view.unmap(&mut shootdown, own);
            }
        }
        Ok(())
    }

    pub(crate) fn release(self, space: u64) -> Result<(), Refusal> {
        let mut result = Ok(());
        for slot in self.monitor.enclaves.seen_from(Some(space)) {
            let mut enclave = slot.lock();
            match enclave.views.find(self.platform, space) {
                Some(view) if view.threads() != 0 => result = Err(ErrorCode::EnclaveAct.into()),
                Some(view) => enclave.views.remove(self, view),
                None => {}
            }
            slot.publish_spaces(self.platform, &enclave);
        }
        result
    }

    pub(crate) fn forget_guest_pages(self, addresses: Range<u64>) {
        let frames = pages_of(addresses);
        let address_bits = pte::ADDRESS & !self.platform.encryption_mask();
        for slot in self.monitor.enclaves.seen_from(None) {
            let enclave = slot.lock();
            let mut shootdown = Shootdown::new(self.platform);
            for view in enclave.views.iter(self.platform) {
                for run in process_runs(&enclave, view) {
                    view.shadow().for_each(self.platform, run, |_, at, entry| {
                        if frames.contains(&((entry & address_bits) / PAGE_SIZE)) {
                            shootdown.replace(at, 0);
                        }
                    });
                }
            }
        }
    }

    /// Empties the shadow tables of enclaves, in turn, until an eighth of the pool is free.
    /// Their threads go on, and fill them again. The caller holds no lock.
    pub(crate) fn reclaim_shadows(self) {
        let pool = &self.monitor.shadows;
        for slot in self.monitor.enclaves.in_turn() {
            self.drop_shadows(&mut slot.lock());
            if pool.free_frames() > pool.frames() / 8 {
                break;
            }
        }
    }

    pub(crate) fn drop_shadows(self, enclave: &mut Enclave) {
        let mut shootdown = Shootdown::new(self.platform);
        for view in enclave.views.iter(self.platform) {
            view.shadow()
                .clear(self.platform, &self.monitor.shadows, &mut shootdown);
        }
    }
}
