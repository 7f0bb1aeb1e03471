//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst).

use core::ops::Range;
use nestedsgx_abi::snp::PAGE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How much of a bzImage holds its header.
pub const HEADER_BYTES: usize = 1024;
/// From the start of the loaded kernel.
pub const ENTRY_OFFSET: u64 = 0x200;

mod at {
    pub const ACPI_RSDP: usize = 0x70;
    pub const EFI_INFO: usize = 0x1c0;
    pub const E820_ENTRIES: usize = 0x1e8;
    pub const SETUP_SECTS: usize = 0x1f1;
    pub const JUMP_DISTANCE: usize = 0x201;
    pub const MAGIC: usize = 0x202;
    pub const VERSION: usize = 0x206;
    pub const TYPE_OF_LOADER: usize = 0x210;
    pub const RAMDISK_IMAGE: usize = 0x218;
    pub const RAMDISK_SIZE: usize = 0x21c;
    pub const CMD_LINE_PTR: usize = 0x228;
    pub const KERNEL_ALIGNMENT: usize = 0x230;
    pub const RELOCATABLE: usize = 0x234;
    pub const XLOADFLAGS: usize = 0x236;
    pub const CMDLINE_SIZE: usize = 0x238;
    pub const SETUP_DATA: usize = 0x250;
    pub const PREF_ADDRESS: usize = 0x258;
    pub const INIT_SIZE: usize = 0x260;
    pub const E820_TABLE: usize = 0x2d0;
}

#[derive(Clone, Copy)]
pub enum E820 {
    Ram = 1,
    Reserved = 2,
    Acpi = 3,
}

/// A `setup_data` node that leads Linux to its secrets and CPUID pages.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ConfidentialComputingBlob {
    next: u64,
    kind: u32,
    length: u32,
    blob_address: u64,
    magic: [u8; 4],
    version: u32,
    secrets: [u64; 2],
    cpuid: [u64; 2],
}

impl ConfidentialComputingBlob {
    pub fn new(own_address: u64, secrets: u64, cpuid: u64) -> Self {
        const SETUP_CC_BLOB: u32 = 7;
        Self {
            next: 0,
            kind: SETUP_CC_BLOB,
            length: size_of::<Self>() as u32 - 16,
            blob_address: own_address + core::mem::offset_of!(Self, magic) as u64,
            magic: *b"AMDE",
            version: 1,
            secrets: [secrets, PAGE],
            cpuid: [cpuid, PAGE],
        }
    }
}

/// The "zero page".
pub struct BootParams(pub [u8; PAGE as usize]);

impl BootParams {
    pub fn from_header(image: &[u8; HEADER_BYTES]) -> Result<Self, &'static str> {
        let mut params = Self([0; PAGE as usize]);
        let header = at::SETUP_SECTS..at::MAGIC + usize::from(image[at::JUMP_DISTANCE]);
        params.0[header.clone()].copy_from_slice(&image[header]);
        if params.get::<[u8; 4]>(at::MAGIC) != *b"HdrS" {
            return Err("is not a bzImage");
        }
        if params.get::<u16>(at::VERSION) < 0x20e
            || params.get::<u16>(at::XLOADFLAGS) & 1 == 0
            || params.get::<u8>(at::RELOCATABLE) == 0
            || !params.get::<u32>(at::KERNEL_ALIGNMENT).is_power_of_two()
        {
            return Err("is not a relocatable 64-bit kernel with boot protocol 2.14 or later");
        }
        params.set(at::TYPE_OF_LOADER, 0xffu8);
        Ok(params)
    }

    fn get<T: FromBytes>(&self, offset: usize) -> T {
        T::read_from_prefix(&self.0[offset..])
            .expect("the field is in the page")
            .0
    }

    fn set<T: IntoBytes + Immutable>(&mut self, offset: usize, value: T) {
        self.0[offset..][..size_of::<T>()].copy_from_slice(value.as_bytes());
    }

    /// How much of the file comes before the kernel proper.
    pub fn setup_bytes(&self) -> usize {
        (usize::from(self.get::<u8>(at::SETUP_SECTS)) + 1) * 512
    }

    /// The memory that the kernel needs to unpack itself, at or above `lowest`.
    pub fn kernel_place(&self, lowest: u64) -> Option<Range<u64>> {
        let preferred = self.get::<u64>(at::PREF_ADDRESS).max(lowest);
        let start =
            preferred.checked_next_multiple_of(self.get::<u32>(at::KERNEL_ALIGNMENT).into())?;
        Some(start..start.checked_add(self.get::<u32>(at::INIT_SIZE).into())?)
    }

    pub fn longest_command_line(&self) -> usize {
        self.get::<u32>(at::CMDLINE_SIZE) as usize
    }

    /// All addresses are below 4 GiB.
    pub fn set_addresses(
        &mut self,
        command_line: u64,
        initrd: &Range<u64>,
        rsdp: u64,
        setup_data: u64,
    ) {
        self.set(at::CMD_LINE_PTR, command_line as u32);
        self.set(at::RAMDISK_IMAGE, initrd.start as u32);
        self.set(at::RAMDISK_SIZE, (initrd.end - initrd.start) as u32);
        self.set(at::ACPI_RSDP, rsdp);
        self.set(at::SETUP_DATA, setup_data);
    }

    pub fn set_efi_info(&mut self, info: [u32; 8]) {
        self.set(at::EFI_INFO, info);
    }

    /// There is room for 128 ranges.
    pub fn add_memory(&mut self, range: Range<u64>, kind: E820) {
        let count = self.get::<u8>(at::E820_ENTRIES);
        let entry = at::E820_TABLE + 20 * usize::from(count);
        self.set(entry, [range.start, range.end - range.start]);
        self.set(entry + 16, kind as u32);
        self.set(at::E820_ENTRIES, count + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header() -> [u8; HEADER_BYTES] {
        let mut page = BootParams([0; PAGE as usize]);
        page.set(at::SETUP_SECTS, 39u8);
        page.set(at::JUMP_DISTANCE, 0x6au8);
        page.set(at::MAGIC, *b"HdrS");
        page.set(at::VERSION, 0x20fu16);
        page.set(at::KERNEL_ALIGNMENT, 0x20_0000u32);
        page.set(at::RELOCATABLE, 1u8);
        page.set(at::XLOADFLAGS, 0x7fu16);
        page.set(at::PREF_ADDRESS, 0x10_0000u64);
        page.set(at::INIT_SIZE, 0x400_0000u32);
        page.get(0)
    }

    #[test]
    fn the_kernel_goes_aligned_above_the_firmware() {
        let params = BootParams::from_header(&header()).unwrap();
        assert_eq!(params.setup_bytes(), 20480);
        assert_eq!(
            params.kernel_place(0x100_1000),
            Some(0x120_0000..0x520_0000)
        );
    }

    #[test]
    fn other_files_are_refused() {
        assert_eq!(
            BootParams::from_header(&[0x7f; HEADER_BYTES]).err(),
            Some("is not a bzImage")
        );
        for field in [
            at::VERSION + 1,
            at::XLOADFLAGS,
            at::RELOCATABLE,
            at::KERNEL_ALIGNMENT + 2,
        ] {
            let mut image = header();
            image[field] = 0;
            assert!(BootParams::from_header(&image).is_err());
        }
    }
}
