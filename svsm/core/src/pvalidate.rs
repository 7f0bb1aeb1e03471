//! `SVSM_CORE_PVALIDATE`.
//!
//! At most one page is ever validated for an address. With two, the host could swap them between
//! a check and its use. So the record decides whether `PVALIDATE` runs, not the RMP.

use crate::guest::Guest;
use crate::machine::{Failure, Fault, Machine};
use crate::record::Role;
use nestedsgx_abi::snp::svsm::{ListHeader, PvalidateEntry, status};
use nestedsgx_abi::snp::{PAGE, PageSize};
use zerocopy::IntoBytes;

const MAX_ENTRIES: usize = PAGE as usize / 8 - 1;

/// Some processors keep cache lines from a page's time as shared memory. Reading the first and the
/// last line of each 4 KiB evicts them (CVE-2025-38560). Nothing says that writing does.
fn evict(machine: &impl Machine, start: u64, size: PageSize) -> Result<(), Fault> {
    let pages = (start..start + size.bytes()).step_by(PAGE as usize);
    let mut ends = pages.flat_map(|page| [page, page + PAGE - 8]);
    ends.try_for_each(|end| machine.load(end).map(drop))
}

impl Guest<'_> {
    pub(crate) fn pvalidate(&self, machine: &impl Machine, list: u64) -> Result<(), u32> {
        if list % 8 != 0 {
            return Err(status::INVALID_PARAMETER);
        }
        let mut header = ListHeader::default();
        self.read(machine, list, header.as_mut_bytes())
            .or(Err(status::INVALID_ADDRESS))?;
        let (next, count) = (usize::from(header.next), usize::from(header.entries));
        if next >= count || count > MAX_ENTRIES - (list % PAGE / 8) as usize {
            return Err(status::INVALID_PARAMETER);
        }
        let words = &mut [0u64; MAX_ENTRIES][..count];
        self.read(machine, list + 8, words.as_mut_bytes())
            .or(Err(status::INVALID_ADDRESS))?;

        let result = words[next..].iter().try_for_each(|&word| {
            let entry = PvalidateEntry::decode(word).ok_or(status::INVALID_PARAMETER)?;
            self.change(machine, entry).map(|()| header.next += 1)
        });
        self.write(machine, list, header.as_bytes())
            .or(Err(status::INVALID_ADDRESS))?;
        result
    }

    fn change(&self, machine: &impl Machine, entry: PvalidateEntry) -> Result<(), u32> {
        let PvalidateEntry {
            address,
            size,
            validate,
            ..
        } = entry;
        let from = if validate {
            Role::Unvalidated
        } else {
            Role::Guest
        };
        let Ok(mut hold) = self.record.hold(address, size.bytes(), from) else {
            return self.explain(entry);
        };
        if validate {
            let result = machine.pvalidate(address, size, true);
            if let Err(failure @ Failure::Code(_)) = result {
                return Err(failure.status());
            }
            // The page may be one that held an enclave's secrets until the host moved it here.
            // Unless it is zeroed, its address is lost for good.
            hold.role = Role::Foreign;
            let clean = || evict(machine, address, size).and_then(|()| machine.zero(address, size));
            if result.is_ok() && clean().is_ok() {
                hold.role = self.open_to_guest(machine, address, size);
            }
            (hold.role == Role::Guest)
                .then_some(())
                .ok_or(status::INVALID_ADDRESS)
        } else {
            machine.withdraw_from_enclaves(address..address + size.bytes());
            let revoked = self.revoke(machine, address, size);
            // `Unchanged` is a failure too: the validated page is still in the host's hands.
            let result = revoked.and_then(|()| machine.pvalidate(address, size, false));
            // Before the address is free. A stale translation of ours would send the next
            // validation's zeros to the old page, and the guest would get the new one as it is.
            machine.flush_tlbs();
            hold.role = match result {
                Ok(()) => Role::Unvalidated,
                Err(_) => self.open_to_guest(machine, address, size),
            };
            result.map_err(Failure::status)
        }
    }

    /// The answer to an entry whose pages do not all have the role that it would change.
    fn explain(&self, entry: PvalidateEntry) -> Result<(), u32> {
        let wanted = if entry.validate {
            Role::Guest
        } else {
            Role::Unvalidated
        };
        let count = |wanted: &[Role]| {
            let offsets = (0..entry.size.bytes()).step_by(PAGE as usize);
            offsets
                .filter(|offset| wanted.contains(&self.record.role(entry.address + offset)))
                .count()
        };
        let pages = (entry.size.bytes() / PAGE) as usize;
        let done = count(&[wanted]);
        if count(&[Role::Foreign, Role::Vmsa]) > 0 || self.is_bound_vmsa_in(entry) {
            Err(status::INVALID_ADDRESS)
        } else if done == pages {
            entry
                .ignore_unchanged
                .then_some(())
                .ok_or(status::FAIL_UNCHANGED)
        } else if done == 0 || count(&[Role::Held]) > 0 {
            Err(status::BUSY)
        } else {
            Err(status::FAIL_SIZEMISMATCH)
        }
    }

    /// A VMSA is held while its call is served, and the guest must not retry for that.
    fn is_bound_vmsa_in(&self, entry: PvalidateEntry) -> bool {
        let mut bindings = self.vcpus.iter().filter_map(|vcpu| vcpu.binding());
        bindings.any(|(vmsa, _)| vmsa.wrapping_sub(entry.address) < entry.size.bytes())
    }
}
