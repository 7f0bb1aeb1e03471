//! The items and the directory of QEMU's firmware configuration device. The host chooses every byte.

use core::fmt;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The selector of the directory of files.
pub const DIRECTORY: u16 = 0x19;
const MAX_FILES: u32 = 1024;
/// The selector of the number of vCPUs at launch.
pub const CPUS: u16 = 0x05;
/// The selector of the most vCPUs that the VM may have.
pub const MAX_CPUS: u16 = 0x0f;

/// The error when the device is absent, or a transfer fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceError;

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the host has no working fw_cfg device with DMA")
    }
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

/// A way to read the device's items.
pub trait Device {
    /// Reads the beginning of an item.
    fn read(&self, selector: u16, to: &mut [u8]) -> Result<(), DeviceError>;
    /// Goes on where the last read ended.
    fn read_on(&self, to: &mut [u8]) -> Result<(), DeviceError>;

    /// Looks a file up in the directory.
    fn find(&self, name: &[u8]) -> Result<Option<File>, DeviceError> {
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
