//! QEMU's firmware configuration device, read by DMA through shared memory.

use crate::{Ghcb, SharedMemory, Width};
use nestedsgx_svsm_core::fw_cfg::{Device, DeviceError};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes};

const DMA_HIGH: u16 = 0x514;
const DMA_LOW: u16 = 0x518;
const DMA_SIGNATURE: u32 = u32::from_le_bytes(*b"QEMU");
const READ: u32 = 1 << 1;
const SELECT: u32 = 1 << 3;
/// Where the data begins in the buffer, after the request.
const DATA: usize = 64;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    control: U32,
    length: U32,
    address: U64,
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
}

impl Device for FwCfg {
    fn read(&self, selector: u16, to: &mut [u8]) -> Result<(), DeviceError> {
        self.transfer((u32::from(selector) << 16) | SELECT, 0)?;
        self.read_on(to)
    }

    fn read_on(&self, to: &mut [u8]) -> Result<(), DeviceError> {
        for chunk in to.chunks_mut(self.buffer.bytes() - DATA) {
            self.transfer(READ, chunk.len())?;
            self.buffer.read(DATA, chunk);
        }
        Ok(())
    }
}
