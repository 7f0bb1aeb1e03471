//! The point at which the host takes its snapshot, and what makes each resumed machine its own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use nestedsgx_init::Start;
use rustix::time::{ClockId, Timespec, clock_settime};

/// The simulator's port that pauses the machine for its snapshot.
const SNAPSHOT_PORT: u64 = 0x5f3;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// Returns in a machine that has been resumed, once it has its keys and its devices.
pub fn wait_for_snapshot() -> Result<()> {
    let ports = File::options().write(true).open("/dev/port")?;
    ports.write_all_at(&[0], SNAPSHOT_PORT)?;
    fs::write("/sys/bus/pci/rescan", "1").context("cannot find the devices")
}

/// Sets the clock, and replaces the state of Linux's random numbers.
pub fn take_time_and_seed(start: &Start) -> io::Result<()> {
    let time = Timespec::try_from(start.time).map_err(io::Error::other)?;
    clock_settime(ClockId::Realtime, time)?;
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(&start.seed)?;
    // SAFETY: the request takes no argument.
    match unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
