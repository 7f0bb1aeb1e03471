//! The rate of the time-stamp counter, which QEMU passes through to the guest.
//!
//! Linux would time it against emulated devices, and on a busy host that can be wrong many times
//! over for the whole life of the guest.

use std::time::{Duration, Instant};

fn read() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Both clocks at one moment: of several tries, the one that was least interrupted.
fn sample() -> (u64, Instant) {
    let tries = (0..8).map(|_| (read(), Instant::now(), read()));
    let (before, time, _) = tries
        .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
        .expect("there are 8");
    (before, time)
}

pub fn kilohertz() -> u128 {
    let (first, start) = sample();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
