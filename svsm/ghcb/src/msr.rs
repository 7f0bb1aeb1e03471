//! The GHCB's MSR protocol, which works before there is a GHCB page.

use crate::HostRefused;
use core::arch::asm;
use nestedsgx_abi::snp::ghcb::{PageState, VERSION, msr};

/// The operand for `VERW`, which must be in memory. With AMD's microcode against transient scheduler
/// attacks, that instruction clears the buffers from which later code could infer our loads and stores.
pub static VERW_OPERAND: u16 = 0x10;

/// Puts `value` in the GHCB MSR, and exits to the host with the processor's buffers cleared.
pub(crate) fn exit(value: u64) {
    // SAFETY: the host can change only shared memory, and another level only its own.
    unsafe {
        asm!("verw word ptr [rip + {}]", "wrmsr", "rep vmmcall", sym VERW_OPERAND,
            in("ecx") msr::ADDRESS, in("eax") value as u32, in("edx") (value >> 32) as u32,
            options(nostack));
    }
}

/// Reads an MSR that the processor keeps for the guest, so that there is no exit.
pub fn read(address: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reading an MSR changes nothing.
    unsafe { asm!("rdmsr", in("ecx") address, out("eax") low, out("edx") high, options(nostack)) };
    (u64::from(high) << 32) | u64::from(low)
}

/// Gives bits 63:12 of the answer, in place.
fn request(value: u64, response: u64) -> Result<u64, HostRefused> {
    exit(value);
    let answer = read(msr::ADDRESS);
    (answer & 0xfff == response)
        .then_some(answer & !0xfff)
        .ok_or(HostRefused(answer))
}

/// Whether the host has our version of the GHCB protocol.
pub fn host_speaks_our_version() -> bool {
    request(msr::INFO, msr::INFO_RESPONSE)
        .is_ok_and(|info| ((info >> 32) as u16..=(info >> 48) as u16).contains(&VERSION))
}

/// The features that the host reports, or none if it refuses.
pub fn host_features() -> u64 {
    request(msr::FEATURES, msr::FEATURES_RESPONSE).map_or(0, |features| features >> 12)
}

/// Makes a page shared, and this level's GHCB on this vCPU.
pub(crate) fn register(page: u64) -> Result<(), HostRefused> {
    change_state(page, PageState::Shared)?;
    let answer = request(msr::REGISTER | page, msr::REGISTER_RESPONSE)?;
    (answer == page).then_some(()).ok_or(HostRefused(answer))
}

/// Asks the host to make one page private or shared.
pub fn change_state(page: u64, state: PageState) -> Result<(), HostRefused> {
    let change = msr::PAGE_STATE | page | ((state as u64) << 52);
    let error = request(change, msr::PAGE_STATE_RESPONSE)?;
    (error == 0).then_some(()).ok_or(HostRefused(error))
}

/// Asks the host to end the VM. It never returns, even if the host resumes the vCPU.
pub fn terminate() -> ! {
    loop {
        exit(msr::TERMINATE);
    }
}
