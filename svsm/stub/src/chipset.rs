//! The little of QEMU's q35 machine that Linux cannot set up for itself.
//!
//! QEMU builds its ACPI tables from these registers when they are first read, so this comes first.
//! Linux assigns PCI bus numbers and BARs by itself, inside the windows that the tables give.

use crate::memory::GHCB;
use core::ops::Range;
use nestedsgx_ghcb::Width;

pub const PCI_CONFIGURATION: Range<u64> = 0xb000_0000..0xc000_0000;

const HOST_BRIDGE: u32 = 0;
const Q35_ID: u32 = 0x29c0_8086;
const PCIEXBAR: u32 = 0x60;
const PAM: Range<u32> = 0x90..0x97;

const LPC: u32 = 0x1f << 11;
const PMBASE: u32 = 0x40;
const ACPI_CONTROL: u32 = 0x44;
const ACPI_ENABLE: u32 = 0x80;
const PM_PORTS: u16 = 0x600;

const PM_TIMER: u16 = PM_PORTS + 8;
const PM_TIMER_HERTZ: u64 = 3_579_545;
const PM_TIMER_MASK: u32 = 0xff_ffff;

/// Gives the port through which the register can then be reached.
fn select(device: u32, register: u32) -> u16 {
    GHCB.output(0xcf8, Width::Long, (1 << 31) | device | (register & !3));
    0xcfc + (register & 3) as u16
}

fn write(device: u32, register: u32, width: Width, value: u32) {
    GHCB.output(select(device, register), width, value);
}

pub fn set_up() {
    let id = GHCB.input(select(HOST_BRIDGE, 0), Width::Long);
    if id != Q35_ID {
        fatal!("the machine must be QEMU's q35, but its host bridge is {id:#x}");
    }
    write(HOST_BRIDGE, PCIEXBAR + 4, Width::Long, 0);
    write(
        HOST_BRIDGE,
        PCIEXBAR,
        Width::Long,
        PCI_CONFIGURATION.start as u32 | 1,
    );
    // RAM in place of the option ROMs and the BIOS.
    for register in PAM {
        write(
            HOST_BRIDGE,
            register,
            Width::Byte,
            if register == PAM.start { 0x30 } else { 0x33 },
        );
    }
    write(LPC, PMBASE, Width::Long, u32::from(PM_PORTS) | 1);
    write(LPC, ACPI_CONTROL, Width::Byte, ACPI_ENABLE);
}

/// The PM timer and the TSC at one moment: the best of several tries, since a read of the timer
/// is an exit that the host may be slow to finish.
fn both_clocks() -> (u32, u64) {
    // SAFETY: it only reads a counter.
    let tsc = || unsafe { core::arch::x86_64::_rdtsc() };
    let sample = |_| {
        let before = tsc();
        let timer = GHCB.input(PM_TIMER, Width::Long);
        let taken = tsc().wrapping_sub(before);
        (taken, timer, before.wrapping_add(taken / 2))
    };
    let (_, timer, tsc) = (0..16).map(sample).min().unwrap_or_default();
    (timer, tsc)
}

/// Measures the TSC against the PM timer for 20 ms.
pub fn tsc_kilohertz() -> Option<u32> {
    let (first_timer, first_tsc) = both_clocks();
    (0..10_000).find_map(|_| {
        let (timer, tsc) = both_clocks();
        let ticks = u64::from(timer.wrapping_sub(first_timer) & PM_TIMER_MASK);
        let cycles = tsc.wrapping_sub(first_tsc).checked_mul(PM_TIMER_HERTZ)?;
        (ticks >= PM_TIMER_HERTZ / 50).then(|| (cycles / ticks / 1000) as u32)
    })
}
