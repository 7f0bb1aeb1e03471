//! Leaving RAM for Linux to validate when it first needs it.
//!
//! Linux learns of "unaccepted" memory only from an EFI configuration table. These are just enough
//! of EFI's tables to lead it there. There are no EFI services, which the command line must say.

use core::mem::offset_of;
use nestedsgx_abi::snp::LARGE_PAGE;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_svsm_core::memory_map::MemoryMap;
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub const COMMAND_LINE: &[u8] = b"efi=noruntime ";

/// No RAM below this waits: Linux needs it to start.
const LAZY_START: u64 = 192 << 20;

/// `LINUX_EFI_UNACCEPTED_MEM_TABLE_GUID`.
const UNACCEPTED_GUID: [u8; 16] =
    *b"\x3c\xde\xd1\xd5\x5c\x10\xf9\x44\x9e\xa9\xbc\xef\x98\x12\x00\x31";
const CONVENTIONAL_MEMORY: u64 = 7;
const WRITE_BACK: u64 = 8;

/// Type, physical start, virtual start, pages and attributes.
type Descriptor = [u64; 5];

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Tables {
    // The system table.
    signature: [u8; 8],
    revision: u32,
    header_size: u32,
    checksum: u64,
    vendor_address: u64,
    services: [u64; 9],
    table_count: u64,
    table_address: u64,
    // Its one configuration table.
    guid: [u8; 16],
    unaccepted_address: u64,
    vendor: [u16; 12],
    memory_map: [Descriptor; 64],
    // `struct efi_unaccepted_memory`, whose bitmap follows.
    version: u32,
    unit: u32,
    first_address: u64,
    bitmap_bytes: u64,
}

/// The whole large pages of `ram` that can wait, whatever is loaded: those above 4 GiB.
pub fn lazy_part(ram: &MemoryMap) -> MemoryMap {
    lazy_above(ram, 4 << 30)
}

/// The whole large pages of `ram` that can wait, if the kernel's place ends at `kernel_end` and
/// the stub has `files` bytes to load.
pub fn lazy_part_after(ram: &MemoryMap, kernel_end: u64, files: u64) -> MemoryMap {
    let start = LAZY_START.max(kernel_end.saturating_add(64 << 20));
    lazy_above(ram, start.saturating_add(files).min(ram.end()))
}

fn lazy_above(ram: &MemoryMap, start: u64) -> MemoryMap {
    // Linux puts its page descriptors and other early tables at the top of RAM, at a time when it
    // can validate only 4 KiB with each call.
    let early = ram.bytes() / 32 + (32 << 20);
    let mut lazy = MemoryMap::default();
    for range in ram
        .without(&(ram.end().saturating_sub(early)..u64::MAX))
        .ranges()
    {
        lazy.push(
            range.start.max(start).next_multiple_of(LARGE_PAGE)
                ..range.end / LARGE_PAGE * LARGE_PAGE,
        );
    }
    lazy
}

/// The rest of `ram`.
pub fn ready_part(ram: &MemoryMap, lazy: &MemoryMap) -> MemoryMap {
    (lazy.ranges()).fold(ram.clone(), |ram, range| ram.without(&range))
}

fn bitmap_bytes(lazy: &MemoryMap) -> u64 {
    (lazy.end().saturating_sub(LAZY_START) / LARGE_PAGE).div_ceil(64) * 8
}

pub fn bytes_needed(lazy: &MemoryMap) -> usize {
    (size_of::<Tables>() as u64 + bitmap_bytes(lazy)).next_multiple_of(PAGE) as usize
}

/// Fills zeroed `memory`, which lies at `base`. Returns `struct efi_info` for the boot parameters.
pub fn write(memory: &mut [u8], base: u64, ram: &MemoryMap, lazy: &MemoryMap) -> [u32; 8] {
    let mut tables = Tables {
        signature: *b"IBI SYST",
        revision: 2 << 16,
        header_size: offset_of!(Tables, guid) as u32,
        vendor_address: base + offset_of!(Tables, vendor) as u64,
        table_count: 1,
        table_address: base + offset_of!(Tables, guid) as u64,
        guid: UNACCEPTED_GUID,
        unaccepted_address: base + offset_of!(Tables, version) as u64,
        vendor: b"NestedSGX\0\0\0".map(u16::from),
        version: 1,
        unit: LARGE_PAGE as u32,
        first_address: LAZY_START,
        bitmap_bytes: bitmap_bytes(lazy),
        ..Tables::new_zeroed()
    };
    // The kernel picks a random place for itself from this map, and would validate that a page at a
    // time. It takes its RAM from the other map.
    let ram = ready_part(ram, lazy);
    for (descriptor, range) in tables.memory_map.iter_mut().zip(ram.ranges()) {
        *descriptor = [
            CONVENTIONAL_MEMORY,
            range.start,
            0,
            (range.end - range.start) / PAGE,
            WRITE_BACK,
        ];
    }
    let (head, bitmap) = memory.split_at_mut(size_of::<Tables>());
    head.copy_from_slice(tables.as_bytes());
    for page in lazy
        .ranges()
        .flat_map(|range| range.step_by(LARGE_PAGE as usize))
    {
        let bit = ((page - LAZY_START) / LARGE_PAGE) as usize;
        bitmap[bit / 8] |= 1 << (bit % 8);
    }

    let descriptor = size_of::<Descriptor>() as u32;
    let map = base as u32 + offset_of!(Tables, memory_map) as u32;
    let map_bytes = descriptor * ram.ranges().count() as u32;
    [
        u32::from_le_bytes(*b"EL64"),
        base as u32,
        descriptor,
        1,
        map,
        map_bytes,
        0,
        0,
    ]
}

const _: () = assert!(offset_of!(Tables, table_count) == 104 && offset_of!(Tables, guid) == 120);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_large_pages_in_the_middle_wait() {
        let mut ram = MemoryMap::default();
        ram.push(0..LAZY_START - PAGE);
        assert_eq!(lazy_part_after(&ram, 0, 0).bytes(), 0);

        ram.push(LAZY_START..LAZY_START + 2 * LARGE_PAGE + PAGE);
        ram.push(LAZY_START + 8 * LARGE_PAGE + PAGE..LAZY_START + 10 * LARGE_PAGE);
        ram.push(5 << 30..6 << 30);
        let lazy = lazy_part_after(&ram, 0, 0);
        assert!(((6 << 30) - (74 << 20)..=(6 << 30) - (70 << 20)).contains(&lazy.end()));
        let start = |lazy: MemoryMap| lazy.ranges().next().map(|range| range.start);
        assert_eq!(
            start(lazy_part_after(&ram, 0, 1)),
            Some(LAZY_START + LARGE_PAGE)
        );
        assert_eq!(start(lazy_part_after(&ram, 300 << 20, 0)), Some(5 << 30));
        assert_eq!(start(lazy_part_after(&ram, u64::MAX, 1)), None);
        assert_eq!(start(lazy_part(&ram)), Some(5 << 30));
        let mut memory = vec![0; bytes_needed(&lazy)];
        write(&mut memory, 0x1000, &ram, &lazy);
        assert_eq!(
            memory[size_of::<Tables>()..][..8],
            [0b11, 0b10, 0, 0, 0, 0, 0, 0]
        );
    }
}
