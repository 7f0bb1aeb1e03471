//! QEMU's firmware configuration device, read by DMA through shared memory.

use crate::{Ghcb, SharedMemory, Width};
use core::fmt;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const DMA_HIGH: u16 = 0x514;
const DMA_LOW: u16 = 0x518;
const DMA_SIGNATURE: u32 = u32::from_le_bytes(*b"QEMU");
const READ: u32 = 1 << 1;
const SELECT: u32 = 1 << 3;
const DIRECTORY: u16 = 0x19;
const MAX_FILES: u32 = 1024;
/// Where the data begins in the buffer, after the request.
const DATA: usize = 64;

/// The selector of the number of vCPUs at launch.
pub const CPUS: u16 = 0x05;
/// The selector of the most vCPUs that the VM may have.
pub const MAX_CPUS: u16 = 0x0f;

/// The error when the device is absent, or a transfer fails.
#[derive(Clone, Copy, Debug)]
pub struct DeviceError;

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the host has no working fw_cfg device with DMA")
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    control: U32,
    length: U32,
    address: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Entry {
    size: U32,
    selector: U16,
    reserved: U16,
    name: [u8; 56],
}

/// An item that has a name.
#[derive(Clone, Copy)]
pub struct File {
    /// The number by which it is read.
    pub selector: u16,
    /// Its size in bytes.
    pub size: usize,
}

/// The device.
pub struct FwCfg {
    ghcb: Ghcb,
    buffer: SharedMemory,
}

impl FwCfg {
    /// Finds the device. Transfers go through `buffer`.
    pub fn new(ghcb: Ghcb, buffer: SharedMemory) -> Result<Self, DeviceError> {
        let present = ghcb.input(DMA_HIGH, Width::Long) == DMA_SIGNATURE;
        present.then_some(Self { ghcb, buffer }).ok_or(DeviceError)
    }

    /// Reads the beginning of an item.
    pub fn read(&self, selector: u16, to: &mut [u8]) -> Result<(), DeviceError> {
        self.transfer((u32::from(selector) << 16) | SELECT, 0)?;
        self.read_on(to)
    }

    /// Goes on where the last read ended.
    pub fn read_on(&self, to: &mut [u8]) -> Result<(), DeviceError> {
        for chunk in to.chunks_mut(self.buffer.bytes() - DATA) {
            self.transfer(READ, chunk.len())?;
            self.buffer.read(DATA, chunk);
        }
        Ok(())
    }

    fn transfer(&self, control: u32, length: usize) -> Result<(), DeviceError> {
        let at = self.buffer.physical();
        let request = Request {
            control: control.into(),
            length: (length as u32).into(),
            address: (at + DATA as u64).into(),
        };
        self.buffer.write(0, request.as_bytes());
        self.ghcb
            .output(DMA_HIGH, Width::Long, ((at >> 32) as u32).swap_bytes());
        // QEMU finishes the transfer before this write returns.
        self.ghcb
            .output(DMA_LOW, Width::Long, (at as u32).swap_bytes());
        let mut status = [0; 4];
        self.buffer.read(0, &mut status);
        (status == [0; 4]).then_some(()).ok_or(DeviceError)
    }

    /// Looks a file up in the directory.
    pub fn find(&self, name: &[u8]) -> Result<Option<File>, DeviceError> {
        let mut count = U32::ZERO;
        self.read(DIRECTORY, count.as_mut_bytes())?;
        let mut batch = <[Entry; 32]>::new_zeroed();
        let mut left = count.get().min(MAX_FILES) as usize;
        while left > 0 {
            let entries = &mut batch[..left.min(32)];
            self.read_on(entries.as_mut_bytes())?;
            left -= entries.len();
            let named = |entry: &&Entry| entry.name.split(|&byte| byte == 0).next() == Some(name);
            if let Some(entry) = entries.iter().find(named) {
                return Ok(Some(File {
                    selector: entry.selector.get(),
                    size: entry.size.get() as usize,
                }));
            }
        }
        Ok(None)
    }
}
