//! QEMU's firmware configuration device, read before the guest starts.

use crate::cpu;
use alloc::vec::Vec;

const CPU_COUNT: u16 = 0x05;
const FILE_DIRECTORY: u16 = 0x19;
/// More than any setting needs, so that a wrong file is refused for its size.
const LONGEST_FILE: u32 = 64 << 10;

fn select(item: u16) {
    cpu::write_port(0x510, 2, item.into());
}

fn byte() -> u8 {
    cpu::read_port(0x511, 1) as u8
}

fn bytes<const N: usize>() -> [u8; N] {
    core::array::from_fn(|_| byte())
}

pub fn cpu_count() -> u16 {
    select(CPU_COUNT);
    u16::from_le_bytes(bytes())
}

/// The simulator's option or setting of this name.
pub fn setting(name: &str) -> Option<Vec<u8>> {
    file(&alloc::format!("opt/snp-sim/{name}"))
}

fn file(name: &str) -> Option<Vec<u8>> {
    select(FILE_DIRECTORY);
    for _ in 0..u32::from_be_bytes(bytes()) {
        let size = u32::from_be_bytes(bytes());
        let [high, low, _, _] = bytes();
        let found: [u8; 56] = bytes();
        if found.split(|&byte| byte == 0).next() == Some(name.as_bytes()) {
            select(u16::from_be_bytes([high, low]));
            return Some((0..size.min(LONGEST_FILE)).map(|_| byte()).collect());
        }
    }
    None
}
