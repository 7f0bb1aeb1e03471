//! The option `hostile`: a host that does what SEV-SNP leaves open to it.

mod events;
mod messages;
mod orders;
mod pages;
mod replies;

use crate::events::log;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use nestedsgx_snp_model::attacks::{self, Attacks, NAMES};

pub use attacks::Attack;

/// The counter of attack 0. The others follow it.
const FIRST_COUNTER: usize = 0x80;
const BREACH_COUNTER: usize = 0xff;

static AT_LAUNCH: AtomicU64 = AtomicU64::new(0);
/// Those, and the ones that the guest has ordered.
static ACTIVE: AtomicU64 = AtomicU64::new(0);
static ACTS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];
static BREACHES: AtomicU64 = AtomicU64::new(0);

pub fn begin(attacks: Attacks) {
    AT_LAUNCH.store(attacks.0, Relaxed);
    ACTIVE.store(attacks.0, Relaxed);
}

pub fn is_active() -> bool {
    ACTIVE.load(Relaxed) != 0
}

fn intends(attack: Attack) -> bool {
    Attacks(ACTIVE.load(Relaxed)).contains(attack)
}

fn acts(attack: Attack) -> u64 {
    ACTS[attack as usize].load(Relaxed)
}

/// Whether the host takes this chance. If so, the act is counted, and the first one is logged.
pub fn commits(attack: Attack) -> bool {
    let commits = intends(attack);
    if commits && ACTS[attack as usize].fetch_add(1, Relaxed) == 0 {
        log(format_args!("hostile host: {}", NAMES[attack as usize]));
    }
    commits
}

/// The guest has given the host a means to break it.
fn breach(what: core::fmt::Arguments<'_>) {
    BREACHES.fetch_add(1, Relaxed);
    log(format_args!("breach: {what}"));
}

pub fn counter(index: usize) -> Option<u64> {
    let counter = match index {
        BREACH_COUNTER => &BREACHES,
        _ => ACTS.get(index.checked_sub(FIRST_COUNTER)?)?,
    };
    Some(counter.load(Relaxed))
}

/// The RAM that the host tells the guest of.
pub fn memory_map(ram: &[Range<u64>]) -> Vec<Range<u64>> {
    use Attack::{DistantMap, OverlappingMap, PhantomMap, SplinteredMap};
    let mut map = ram.to_vec();
    for lie in [OverlappingMap, SplinteredMap, PhantomMap, DistantMap] {
        if commits(lie) {
            let end = map.last().map_or(0, |range| range.end);
            map.extend(attacks::false_ram(lie, end));
        }
    }
    map
}

/// SplitMix64 from a fixed seed, so that a launch on one vCPU meets the same lies each time.
fn random() -> u64 {
    static STATE: AtomicU64 = AtomicU64::new(1);
    let mut value = STATE.fetch_add(0x9e37_79b9_7f4a_7c15, Relaxed);
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
