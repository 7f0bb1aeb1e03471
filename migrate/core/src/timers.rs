//! A program's timerfds, which we set again after CRIU has restored them.
//!
//! Linux starts a periodic timer's next period only when its tick is read. CRIU takes one whose
//! tick is unread for stopped, and it would never fire again. CRIU also sets an absolute timer up to
//! a second early, and makes one on the wall clock late by the time that the program was away.

use std::fs;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rustix::time::{
    ClockId, Itimerspec, TimerfdTimerFlags, Timespec, clock_gettime, timerfd_gettime,
    timerfd_settime,
};
use serde::{Deserialize, Serialize};

use crate::process::Process;

const SECOND: i128 = 1_000_000_000;
/// `TFD_IOC_SET_TICKS`, from linux/timerfd.h.
const SET_TICKS: libc::Ioctl = 0x4008_5400;

/// One timerfd. Its times are in nanoseconds.
#[derive(Clone, Deserialize, Serialize)]
pub struct Timer {
    /// The process's PID in its own namespace.
    pid: i32,
    descriptor: i32,
    clock: i32,
    flags: u32,
    /// The next expiry, on the process's clock if the flags say that it is absolute.
    next: Option<u64>,
    interval: u64,
    /// The expiries that have not been read.
    ticks: u64,
}

fn nanoseconds(time: Timespec) -> i128 {
    i128::from(time.tv_sec) * SECOND + i128::from(time.tv_nsec)
}

fn timespec(nanoseconds: i128) -> Timespec {
    Timespec {
        tv_sec: (nanoseconds / SECOND) as i64,
        tv_nsec: (nanoseconds % SECOND) as i64,
    }
}

/// Returns our reading of a timer's clock, and how far the process's time namespace is ahead.
fn read_clock(clock: i32, process: Process) -> (i128, i128) {
    let (id, name) = match clock {
        libc::CLOCK_MONOTONIC => (ClockId::Monotonic, "monotonic"),
        libc::CLOCK_BOOTTIME | libc::CLOCK_BOOTTIME_ALARM => (ClockId::Boottime, "boottime"),
        _ => (ClockId::Realtime, "realtime"),
    };
    let offset = |of: &str| {
        let text = fs::read_to_string(format!("/proc/{of}/timens_offsets")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        let mut numbers = line.split_whitespace().flat_map(str::parse::<i128>);
        Some(numbers.next()? * SECOND + numbers.next()?)
    };
    let ahead = offset(&process.pid.to_string()).unwrap_or(0) - offset("self").unwrap_or(0);
    (nanoseconds(clock_gettime(id)), ahead)
}

impl Timer {
    /// Reads a timer of a paused process.
    pub(crate) fn read(process: Process, descriptor: i32) -> Result<Self> {
        let field = |name, radix| {
            let text = process.descriptor_field(descriptor, name);
            let number = text.and_then(|text| u64::from_str_radix(&text, radix).ok());
            number.with_context(|| format!("cannot read a timer of process {}", process.pid))
        };
        let (clock, flags) = (
            field("clockid", 10)? as i32,
            field("settime flags", 8)? as u32,
        );
        // Unlike fdinfo, this starts the next period.
        let time = timerfd_gettime(process.descriptor(descriptor)?)?;
        let (left, (now, ahead)) = (nanoseconds(time.it_value), read_clock(clock, process));
        let is_absolute = flags & TimerfdTimerFlags::ABSTIME.bits() != 0;
        let interval = nanoseconds(time.it_interval) as u64;
        let ticks = field("ticks", 10)?;
        // A period may have ended just as it was read.
        let is_running = left > 0 || interval > 0 && ticks > 0;
        let next = if is_absolute {
            now + ahead + left
        } else {
            left
        };
        Ok(Self {
            pid: process.own_pid(),
            next: is_running.then_some(next as u64),
            descriptor,
            clock,
            flags,
            interval,
            ticks,
        })
    }

    fn set(&self, process: Process) -> Result<()> {
        let flags = TimerfdTimerFlags::from_bits_retain(self.flags);
        let ahead = match flags.contains(TimerfdTimerFlags::ABSTIME) {
            true => read_clock(self.clock, process).1,
            false => 0,
        };
        let time = Itimerspec {
            it_interval: timespec(self.interval.into()),
            it_value: timespec(
                self.next
                    .map_or(0, |next| (i128::from(next) - ahead).max(1)),
            ),
        };
        let file = process.descriptor(self.descriptor)?;
        timerfd_settime(&file, flags, &time)?;
        // SAFETY: this ioctl reads one `u64`.
        if self.ticks > 0 && unsafe { libc::ioctl(file.as_raw_fd(), SET_TICKS, &self.ticks) } < 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        Ok(())
    }
}

/// Sets the timers of restored processes that have not yet run.
pub(crate) fn set_all(timers: &[Timer], processes: &[Process]) -> Result<()> {
    for &process in processes.iter().filter(|_| !timers.is_empty()) {
        let pid = process.own_pid();
        for timer in timers.iter().filter(|timer| timer.pid == pid) {
            (timer.set(process)).with_context(|| format!("cannot set a timer of process {pid}"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
    use std::os::fd::OwnedFd;

    /// Sets a timer, lets `before` pass, and returns a new timer that was set from its description.
    fn copy(
        flags: TimerfdTimerFlags,
        value: i128,
        interval: i128,
        before: fn(&OwnedFd),
    ) -> OwnedFd {
        let us = Process::find(std::process::id() as i32).unwrap();
        let [old, new] = [(); 2]
            .map(|()| timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).unwrap());
        let time = Itimerspec {
            it_interval: timespec(interval),
            it_value: timespec(value),
        };
        timerfd_settime(&old, flags, &time).unwrap();
        before(&old);
        let mut timer = Timer::read(us, old.as_raw_fd()).unwrap();
        timer.descriptor = new.as_raw_fd();
        set_all(&[timer], &[us]).unwrap();
        new
    }

    fn left(timer: &OwnedFd) -> i128 {
        nanoseconds(timerfd_gettime(timer).unwrap().it_value)
    }

    #[test]
    fn a_timer_goes_on_as_it_was() {
        const HOUR: i128 = 3600 * SECOND;
        let (relative, absolute) = (TimerfdTimerFlags::empty(), TimerfdTimerFlags::ABSTIME);
        let expire = |timer: &OwnedFd| _ = poll(&mut [PollFd::new(timer, PollFlags::IN)], None);
        let unread = copy(relative, 1, HOUR, expire);
        let mut ticks = [0; 8];
        rustix::io::read(&unread, &mut ticks).unwrap();
        assert_eq!(u64::from_ne_bytes(ticks), 1);
        assert!(left(&unread) > HOUR / 2);

        assert_eq!(left(&copy(relative, 0, HOUR, |_| {})), 0);
        assert_eq!(left(&copy(relative, 1, 0, expire)), 0);
        let deadline = nanoseconds(clock_gettime(ClockId::Monotonic)) + HOUR;
        let left = left(&copy(absolute, deadline, 0, |_| {}));
        let next = left + nanoseconds(clock_gettime(ClockId::Monotonic));
        assert!((deadline..deadline + HOUR / 2).contains(&next));
    }
}
