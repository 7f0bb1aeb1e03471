//! The host's clock, and its alarm for VMPL0.
//!
//! Each processor has one APIC timer, and the guest owns it. While VMPL0 runs, the host borrows
//! it and makes it send an NMI, which gets through while the guest's interrupts stay pending.
//! That is slow, and most calls are short. So if the guest's own tick is near, the host borrows the
//! timer only once an interrupt for the guest is pending, and VMPL0's timer may be that much late.

use crate::{cpu, lapic};
use core::arch::asm;
use core::arch::x86_64::_rdtsc;
use core::sync::atomic::{AtomicU64, Ordering};
use nestedsgx_snp_model::apic::{LVT_MASKED, LVT_PERIODIC, divide_shift};

const DIVIDE_BY_ONE: u32 = 0xb;
/// In nanoseconds: Linux's tick at 250 Hz, and a little more.
const NEAR: u64 = 4_200_000;

/// Nanoseconds for 2^32 ticks of the TSC.
static SCALE: AtomicU64 = AtomicU64::new(0);

fn tsc() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC.
    unsafe { _rdtsc() }
}

/// Whether the TSC counts instructions, as it does under `-icount shift=0`.
pub fn counts_instructions() -> bool {
    let (before, after): (u32, u32);
    // SAFETY: it only reads the TSC.
    unsafe {
        asm!("rdtsc", "mov {:e}, eax", ".rept 1000", "nop", ".endr", "rdtsc",
            out(reg) before, out("eax") after, out("edx") _, options(nomem, nostack));
    }
    after.wrapping_sub(before) == 1002
}

/// Nanoseconds.
pub fn now() -> u64 {
    ((u128::from(tsc()) * u128::from(SCALE.load(Ordering::Relaxed))) >> 32) as u64
}

/// Sleeps for a millisecond. Only for use before the guest starts.
pub fn nap() {
    lapic::write(lapic::TIMER, lapic::DELIVER_NMI);
    lapic::write(lapic::INITIAL_COUNT, 1_000_000);
    while !cpu::wait_for_nmi() {}
    lapic::write(lapic::TIMER, LVT_MASKED);
    lapic::write(lapic::INITIAL_COUNT, 0);
}

/// Measures the TSC against the APIC timer, which counts nanoseconds in QEMU.
pub fn calibrate() {
    // The tightest of several readings, in case QEMU's thread loses the processor during one.
    let sample = || {
        let readings = (0..16).map(|_| (tsc(), lapic::read(lapic::CURRENT_COUNT), tsc()));
        let tightest = readings.min_by_key(|(before, _, after)| after - before);
        tightest.map_or((0, 0), |(before, count, _)| (before, count))
    };
    lapic::write(lapic::TIMER, LVT_MASKED);
    lapic::write(lapic::DIVIDE, DIVIDE_BY_ONE);
    loop {
        lapic::write(lapic::INITIAL_COUNT, u32::MAX);
        let (start, first) = sample();
        while lapic::read(lapic::CURRENT_COUNT) > first.saturating_sub(3_000_000) {}
        let (end, last) = sample();
        if last != 0 {
            SCALE.store(
                (u64::from(first - last) << 32) / (end - start),
                Ordering::Relaxed,
            );
            break;
        }
    }
    lapic::write(lapic::INITIAL_COUNT, 0);
}

/// The guest's timer as it was when borrowed.
struct Loan {
    lvt: u32,
    initial: u32,
    current: u32,
    shift: u32,
    since: u64,
}

#[derive(Default)]
pub struct Alarm {
    loan: Option<Loan>,
    set_for: Option<u64>,
    guests_tick_is_near: Option<bool>,
    /// Counts by which a periodic timer is behind, because giving it back restarts its period.
    arrears: u64,
}

impl Alarm {
    pub fn is_borrowed(&self) -> bool {
        self.loan.is_some()
    }

    /// Whether the guest's timer will soon raise an interrupt that nothing holds back.
    pub fn can_wait_for_guest(&mut self) -> bool {
        !self.is_borrowed()
            && *self.guests_tick_is_near.get_or_insert_with(|| {
                let count = u64::from(lapic::read(lapic::CURRENT_COUNT));
                (1..=NEAR).contains(&(count << divide_shift(lapic::read(lapic::DIVIDE))))
                    && lapic::is_open_to(lapic::read(lapic::TIMER))
            })
    }

    pub fn forget_guests_tick(&mut self) {
        self.guests_tick_is_near = None;
    }

    /// To be called after any NMI: the two clocks differ a little, so it may have come early.
    pub fn may_have_rung(&mut self) {
        self.set_for = None;
    }

    pub fn set(&mut self, deadline: u64) {
        if self.set_for.replace(deadline) == Some(deadline) {
            return;
        }
        let borrowed = self.is_borrowed();
        let loan = self.loan.get_or_insert_with(|| Loan {
            lvt: lapic::read(lapic::TIMER),
            initial: lapic::read(lapic::INITIAL_COUNT),
            shift: divide_shift(lapic::read(lapic::DIVIDE)),
            current: lapic::read(lapic::CURRENT_COUNT),
            since: now(),
        });
        if !borrowed {
            lapic::write(lapic::TIMER, lapic::DELIVER_NMI);
        }
        let count = (deadline.saturating_sub(now()) >> loan.shift) + 1;
        lapic::write(lapic::INITIAL_COUNT, count.min(u32::MAX.into()) as u32);
    }

    /// Gives the timer back, and raises the guest's interrupt if that fell due meanwhile.
    pub fn give_back(&mut self) {
        let Some(loan) = self.loan.take() else {
            return;
        };
        self.set_for = None;
        let elapsed = (now() - loan.since) >> loan.shift;
        let (count, due) = if loan.initial == 0 {
            (0, false)
        } else if loan.lvt & LVT_PERIODIC != 0 {
            let behind = self.arrears + u64::from(loan.initial - loan.current) + elapsed;
            self.arrears = behind % u64::from(loan.initial);
            (loan.initial, behind >= loan.initial.into())
        } else {
            // A count of zero does not prove that QEMU had delivered the interrupt. One too many
            // is harmless, but a lost one stops the guest's clock.
            let left = u64::from(loan.current).saturating_sub(elapsed) as u32;
            (left, left == 0)
        };
        // A long count first, so that neither side's count runs out under the other's vector.
        lapic::write(lapic::INITIAL_COUNT, u32::MAX);
        lapic::write(lapic::TIMER, loan.lvt);
        lapic::write(lapic::INITIAL_COUNT, count);
        if due && loan.lvt & LVT_MASKED == 0 {
            lapic::raise(loan.lvt as u8);
        }
    }
}
