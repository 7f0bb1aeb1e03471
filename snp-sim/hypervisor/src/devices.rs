//! The guest's accesses to ports, MMIO and MSRs. Nearly all go on to QEMU.

use crate::events::{CONSOLE_PORT, EXIT_PORT, stop};
use crate::machine::COUNTERS;
use crate::{cpu, hostile};
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use nestedsgx_snp_model::fields::Fields;

const KEYBOARD_COMMAND: u16 = 0x64;
const SYSTEM_CONTROL: u16 = 0x92;
const FW_CFG_SELECTOR: u16 = 0x510;
/// The sizes of QEMU's `-kernel`, `-initrd` and `-append`. They are the simulator's own, and OVMF
/// would take them for the guest's.
const OWN_ITEMS: [u16; 3] = [0x08, 0x0b, 0x14];
const NO_ITEM: u32 = 0xffff;
const COUNTER_INDEX: u16 = 0x5f0;
const COUNTER_VALUE: Range<u16> = 0x5f8..0x600;
const ACPI_CONTROL: u16 = 0x604;
const RESET_CONTROL: u16 = 0xcf9;
const ACPI_SLEEP: u32 = 1 << 13;

pub const WATCHED_PORTS: [Range<u16>; 8] = [
    KEYBOARD_COMMAND..KEYBOARD_COMMAND + 1,
    SYSTEM_CONTROL..SYSTEM_CONTROL + 1,
    CONSOLE_PORT..CONSOLE_PORT + 1,
    EXIT_PORT..EXIT_PORT + 4,
    FW_CFG_SELECTOR..FW_CFG_SELECTOR + 1,
    COUNTER_INDEX..COUNTER_VALUE.end,
    ACPI_CONTROL..ACPI_CONTROL + 2,
    RESET_CONTROL..RESET_CONTROL + 1,
];

static LATCHED_COUNTER: AtomicU64 = AtomicU64::new(0);

/// Sets what the guest reads next from the counters' ports.
pub fn latch(value: u64) {
    LATCHED_COUNTER.store(value, Relaxed);
}

pub fn read_port(port: u16, bytes: usize) -> u32 {
    if !COUNTER_VALUE.contains(&port) {
        return cpu::read_port(port, bytes);
    }
    let value = LATCHED_COUNTER.load(Relaxed) >> (8 * (port - COUNTER_VALUE.start));
    value as u32 & u32::MAX >> (32 - 8 * bytes)
}

pub fn write_port(port: u16, bytes: usize, value: u32) {
    let byte = value as u8;
    let resets = match port {
        KEYBOARD_COMMAND => byte & 0xf1 == 0xf0,
        SYSTEM_CONTROL => byte & 1 != 0,
        RESET_CONTROL => byte & 4 != 0,
        _ => false,
    };
    let sleeps = (port == ACPI_CONTROL && bytes > 1 && value & ACPI_SLEEP != 0)
        || (port == ACPI_CONTROL + 1 && value << 8 & ACPI_SLEEP != 0);
    if resets {
        stop!(Reset, "the guest reset the machine through port {port:#x}");
    } else if sleeps {
        stop!(Poweroff, "the guest powered off");
    } else if port == FW_CFG_SELECTOR && OWN_ITEMS.contains(&(value as u16)) {
        cpu::write_port(port, bytes, NO_ITEM);
    } else if port == COUNTER_INDEX {
        latch(hostile::counter(byte.into()).unwrap_or_else(|| COUNTERS.get(byte.into())));
    } else if port != CONSOLE_PORT && !(EXIT_PORT..EXIT_PORT + 4).contains(&port) {
        cpu::write_port(port, bytes, value);
    }
}

/// One access of 1, 2, 4 or 8 bytes.
///
/// # Safety
/// `address` must be a device's, and aligned to the size.
pub unsafe fn access_mmio(address: u64, data: &mut [u8], write: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        match (data.len(), write) {
            (1, true) => (address as *mut u8).write_volatile(data[0]),
            (2, true) => (address as *mut u16).write_volatile(data.u16_at(0)),
            (4, true) => (address as *mut u32).write_volatile(data.u32_at(0)),
            (_, true) => (address as *mut u64).write_volatile(data.u64_at(0)),
            (1, false) => data[0] = (address as *const u8).read_volatile(),
            (2, false) => data.put_u16(0, (address as *const u16).read_volatile()),
            (4, false) => data.put_u32(0, (address as *const u32).read_volatile()),
            (_, false) => data.put_u64(0, (address as *const u64).read_volatile()),
        }
    }
}

/// MSRs from here up include the simulator's own SVM controls.
const AMD_SYSTEM_MSRS: u32 = 0xc001_0000;
const MSR_HWCR: u32 = 0xc001_0015;

pub fn read_msr(msr: u32) -> u64 {
    match msr {
        ..AMD_SYSTEM_MSRS => cpu::read_msr(msr),
        // The TSC counts at the P0 frequency.
        MSR_HWCR => 1 << 24,
        _ => 0,
    }
}

/// Memory-type and machine-check registers keep their values. Other writes are dropped.
pub fn write_msr(msr: u32, value: u64) {
    if matches!(msr, 0x17a | 0x17b | 0x200..=0x26f | 0x2ff | 0x400..0x480) {
        // SAFETY: TCG only stores these.
        unsafe { cpu::write_msr(msr, value) };
    }
}
