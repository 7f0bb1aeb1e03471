//! A fw_cfg device whose items are the fuzzer's, behind the types that `fw_cfg.rs` reaches it by.

use std::cell::RefCell;

const BUFFER_BYTES: usize = 1024;

#[derive(Default)]
struct Device {
    /// By selector.
    items: Vec<Vec<u8>>,
    unread: Vec<u8>,
    buffer: Vec<u8>,
}

thread_local! {
    static DEVICE: RefCell<Device> = RefCell::default();
}

pub fn plug_in(items: Vec<Vec<u8>>) {
    DEVICE.set(Device {
        items,
        unread: Vec::new(),
        buffer: vec![0; BUFFER_BYTES],
    });
}

impl Device {
    /// As QEMU's does, it reads zeros past an item's end. An item that is absent is an error.
    fn transfer(&mut self) {
        const SELECT: usize = 1 << 3;
        let word = |at: usize| u32::from_be_bytes(self.buffer[at..at + 4].try_into().unwrap());
        let [control, length, address] = [0, 4, 12].map(|at| word(at) as usize);
        if control & SELECT != 0 {
            let Some(item) = self.items.get(control >> 16) else {
                return;
            };
            self.unread = item.iter().rev().copied().collect();
        }
        self.buffer[address..][..length].fill_with(|| self.unread.pop().unwrap_or(0));
        self.buffer[..4].fill(0);
    }
}

pub enum Width {
    Long,
}

#[derive(Clone, Copy)]
pub struct Ghcb;

impl Ghcb {
    pub fn input(&self, _port: u16, _: Width) -> u32 {
        u32::from_le_bytes(*b"QEMU")
    }

    pub fn output(&self, port: u16, _: Width, _value: u32) {
        const STARTS_TRANSFER: u16 = 0x518;
        if port == STARTS_TRANSFER {
            DEVICE.with_borrow_mut(Device::transfer);
        }
    }
}

#[derive(Clone, Copy)]
pub struct SharedMemory;

impl SharedMemory {
    pub fn bytes(&self) -> usize {
        BUFFER_BYTES
    }

    pub fn physical(&self) -> u64 {
        0
    }

    pub fn read(&self, offset: usize, to: &mut [u8]) {
        DEVICE.with_borrow(|device| to.copy_from_slice(&device.buffer[offset..][..to.len()]));
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        DEVICE.with_borrow_mut(|it| it.buffer[offset..][..from.len()].copy_from_slice(from));
    }
}
