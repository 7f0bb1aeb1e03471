//! The emulated processor's local APIC. It belongs to the guest, so what is borrowed goes back.

use nestedsgx_snp_model::apic::LVT_MASKED;

const BASE: usize = 0xfee0_0000;
const ID: usize = 0x20;
const TPR: usize = 0x80;
const PROCESSOR_PRIORITY: usize = 0xa0;
const EOI: usize = 0xb0;
const LOGICAL_ID: usize = 0xd0;
const SPURIOUS: usize = 0xf0;
const IN_SERVICE: usize = 0x100;
const COMMAND: usize = 0x300;
const DESTINATION: usize = 0x310;
pub const TIMER: usize = 0x320;
const LAST_LVT: usize = 0x370;
pub const INITIAL_COUNT: usize = 0x380;
pub const CURRENT_COUNT: usize = 0x390;
pub const DIVIDE: usize = 0x3e0;

pub const DELIVER_NMI: u32 = 4 << 8;
const TO_SELF: u32 = 1 << 18;
const TO_OTHERS: u32 = 3 << 18;

pub fn read(register: usize) -> u32 {
    // SAFETY: the APIC is always at this address, because the guest cannot move it.
    unsafe { ((BASE + register) as *const u32).read_volatile() }
}

pub fn write(register: usize, value: u32) {
    // SAFETY: as in `read`.
    unsafe { ((BASE + register) as *mut u32).write_volatile(value) }
}

pub fn id() -> u32 {
    read(ID) >> 24
}

/// Whether the processor would be told of the interrupt that this LVT entry raises.
pub fn is_open_to(lvt: u32) -> bool {
    const ENABLED: u32 = 1 << 8;
    // The mask and the delivery mode are clear.
    lvt & (LVT_MASKED | 0x700) == 0
        && lvt & 0xf0 > read(PROCESSOR_PRIORITY) & 0xf0
        && read(SPURIOUS) & ENABLED != 0
}

pub fn send_nmi(apic_id: u32) {
    // The guest may be between its two writes of a command.
    let destination = read(DESTINATION);
    write(DESTINATION, apic_id << 24);
    write(COMMAND, DELIVER_NMI);
    write(DESTINATION, destination);
}

pub fn raise(vector: u8) {
    write(COMMAND, TO_SELF | u32::from(vector));
}

/// INIT, then a start-up IPI for real-mode code in `page`.
pub fn start_all_others(page: u8) {
    write(COMMAND, TO_OTHERS | 0x4500);
    write(COMMAND, TO_OTHERS | 0x4600 | u32::from(page));
}

/// What KVM does to a vCPU's APIC when it takes up a new VMSA.
pub fn reset() {
    for register in (TIMER..=LAST_LVT).step_by(16) {
        write(register, LVT_MASKED);
    }
    for register in [INITIAL_COUNT, DIVIDE, TPR, LOGICAL_ID] {
        write(register, 0);
    }
    let in_service: u32 = (0..8).map(|i| read(IN_SERVICE + 16 * i).count_ones()).sum();
    for _ in 0..in_service {
        write(EOI, 0);
    }
    write(SPURIOUS, 0xff);
}
