//! The walk of a process's own page tables, for addresses outside the enclave.
//!
//! The tables are the guest's, so nothing in them is believed but what the guest could do
//! itself. Like the processor, the walk sets the accessed and dirty bits, so a resident page
//! costs no switch to the guest.

use super::access::Access;
use super::pte;
use crate::error::Fault;
use crate::platform::{GuestAddress, Platform};
use nestedsgx_abi::protocol::{SPACE_FIVE_LEVEL, need, page_fault};
use nestedsgx_abi::sgx::PAGE_SIZE;

/// The shadow entry for the process's page at `address`: private memory of the guest's, never
/// executable, and writable only once the process's own entry is dirty.
pub(crate) fn shadow_entry(
    platform: &impl Platform,
    space: u64,
    address: u64,
    access: Access,
) -> Result<u64, Fault> {
    let fault = |code: u32, need: u32| Fault::page(address, access.error_code() | code, need);
    // Nothing that the driver could fault in would cure this.
    let unusable = fault(page_fault::PRESENT, need::NOTHING);
    let c_bit = platform.encryption_mask();

    let mut level = if space & SPACE_FIVE_LEVEL == 0 { 3 } else { 4 };
    let mut table = space & pte::ADDRESS;
    let mut allowed = pte::USER | pte::WRITABLE;
    let (at, entry, page) = loop {
        let span = PAGE_SIZE << (9 * level);
        let at = GuestAddress(table + address / span % 512 * 8);
        let entry: u64 = platform.guest_value(at).map_err(|_| unusable)?;
        if entry & pte::PRESENT == 0 {
            return Err(fault(0, need::PROCESS_PAGE));
        }
        allowed &= entry;
        table = entry & pte::ADDRESS & !c_bit;
        if level == 0 || (level <= 2 && entry & pte::HUGE != 0) {
            let within = address % span / PAGE_SIZE * PAGE_SIZE;
            break (at, entry, table / span * span + within);
        }
        level -= 1;
    };

    let (needed, marks) = match access {
        Access::Write => (pte::USER | pte::WRITABLE, pte::ACCESSED | pte::DIRTY),
        _ => (pte::USER, pte::ACCESSED),
    };
    if allowed & needed != needed {
        return Err(fault(page_fault::PRESENT, need::PROCESS_PAGE));
    }
    if entry & c_bit == 0 || !platform.guest_owns(GuestAddress(page)) {
        return Err(unusable);
    }
    let marked = entry | marks;
    if marked != entry && platform.compare_exchange_guest(at, entry, marked) != Ok(entry) {
        return Err(fault(0, need::RETRY));
    }
    if marked & pte::DIRTY == 0 {
        allowed &= !pte::WRITABLE;
    }
    Ok(page | allowed | entry & pte::KEY | pte::NO_EXECUTE)
}
