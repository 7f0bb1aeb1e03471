//! The memory that the firmware reserves for itself and the EPC.

use crate::launch::{FIRMWARE, FIXED, UEFI};
use crate::memory_map::MemoryMap;
use core::fmt;
use core::ops::Range;
use nestedsgx_abi::snp::{LARGE_PAGE, PAGE};

/// The size of the EPC if the host names none.
pub const DEFAULT_EPC_BYTES: u64 = 64 << 20;
/// With less than this left, no Linux would boot.
const LEAST_GUEST_BYTES: u64 = 128 << 20;

/// The size that each part of the layout must have, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The stacks and VMSAs of all vCPUs but the first.
    pub vcpus: u64,
    /// The heap.
    pub heap: u64,
    /// The monitor's tables.
    pub tables: u64,
    /// The EPC.
    pub epc: u64,
}

/// The places of the firmware's reserved memory. The parts lie in this order, each at a multiple of
/// 2 MiB.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The stacks and VMSAs of all vCPUs but the first.
    pub vcpus: Range<u64>,
    /// The record of each page's role.
    pub record: Range<u64>,
    /// The heap.
    pub heap: Range<u64>,
    /// The monitor's tables.
    pub tables: Range<u64>,
    /// The EPC.
    pub epc: Range<u64>,
    /// All of the above.
    pub reserved: Range<u64>,
}

/// The reasons for which no layout fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayoutError {
    /// The host has no RAM at the firmware's fixed addresses.
    NoFixedMemory,
    /// The EPC has this size, which is not a positive number of pages.
    EpcNotPages(u64),
    /// The EPC does not fit.
    EpcTooLarge {
        /// The size of the EPC.
        epc: u64,
        /// The size of RAM.
        ram: u64,
        /// The size of the largest range of RAM that is free.
        largest_range: u64,
    },
}

impl fmt::Display for LayoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoFixedMemory => write!(f, "the host's memory map has no RAM at {FIXED:#x?}"),
            Self::EpcNotPages(bytes) => {
                write!(
                    f,
                    "an EPC of {bytes} bytes is not a positive multiple of {PAGE}"
                )
            }
            Self::EpcTooLarge {
                epc,
                ram,
                largest_range,
            } => write!(
                f,
                "an EPC of {} MiB does not fit in {} MiB of memory: it and its tables need one \
                 range of RAM (the largest has {} MiB), and the guest needs {} MiB; give the VM \
                 more memory or a smaller EPC",
                epc >> 20,
                ram >> 20,
                largest_range >> 20,
                LEAST_GUEST_BYTES >> 20,
            ),
        }
    }
}

impl Layout {
    /// Places the parts at the top of the highest range that has room.
    pub fn plan(ram: &MemoryMap, needs: Needs) -> Result<Self, LayoutError> {
        if !ram.contains(&FIXED) {
            return Err(LayoutError::NoFixedMemory);
        }
        if needs.epc == 0 || needs.epc % PAGE != 0 {
            return Err(LayoutError::EpcNotPages(needs.epc));
        }
        let usable = ram.without(&FIXED).without(&UEFI);
        let free = usable.without(&(0..FIXED.end));
        Self::place(&free, usable.bytes(), needs).ok_or_else(|| LayoutError::EpcTooLarge {
            epc: needs.epc,
            ram: ram.bytes(),
            largest_range: free
                .ranges()
                .map(|range| range.end - range.start)
                .max()
                .unwrap_or(0),
        })
    }

    fn place(free: &MemoryMap, usable_bytes: u64, needs: Needs) -> Option<Self> {
        let record = crate::record::bytes_for(free.end());
        let sizes = [needs.vcpus, record, needs.heap, needs.tables, needs.epc];
        let total = sizes.iter().try_fold(0u64, |sum, size| {
            sum.checked_add(size.checked_next_multiple_of(LARGE_PAGE)?)
        })?;
        if usable_bytes.checked_sub(total)? < LEAST_GUEST_BYTES {
            return None;
        }
        let reserved = free.highest_fit(total, LARGE_PAGE)?;
        let mut next = reserved.start;
        let [vcpus, record, heap, tables, epc] = sizes.map(|size| {
            let start = next;
            next += size.next_multiple_of(LARGE_PAGE);
            start..start + size
        });
        Some(Self {
            vcpus,
            record,
            heap,
            tables,
            epc,
            reserved,
        })
    }

    /// The RAM that is left for the guest.
    pub fn guest_ram(&self, ram: &MemoryMap) -> MemoryMap {
        ram.without(&FIRMWARE)
            .without(&UEFI)
            .without(&self.reserved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn map(mebibytes: &[(u64, u64)]) -> MemoryMap {
        let mut map = MemoryMap::default();
        mebibytes
            .iter()
            .for_each(|(start, end)| map.push(start * MIB..end * MIB));
        map
    }

    fn plan(ram: &MemoryMap, epc: u64) -> Result<Layout, LayoutError> {
        Layout::plan(
            ram,
            Needs {
                vcpus: 300_000,
                heap: 5 * MIB,
                tables: MIB,
                epc,
            },
        )
    }

    #[test]
    fn the_parts_are_ram_and_are_apart_from_each_other_and_the_guest() {
        let ram = map(&[(0, 2047), (4096, 4200)]);
        for epc in [PAGE, 64 * MIB, 1024 * MIB + PAGE] {
            let layout = plan(&ram, epc).unwrap();
            assert_eq!(layout.epc.end - layout.epc.start, epc);
            assert!(layout.record.end - layout.record.start >= 2 * ram.end() / PAGE);
            let Layout {
                vcpus,
                record,
                heap,
                tables,
                epc,
                ..
            } = layout.clone();
            let mut all: Vec<_> = layout.guest_ram(&ram).ranges().collect();
            all.extend([FIRMWARE, vcpus, record, heap, tables, epc]);
            all.sort_by_key(|range| range.start);
            assert!(all.iter().all(|range| ram.contains(range)));
            assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
    }

    /// The guest can write there, and the launch has validated it already.
    #[test]
    fn the_room_for_ovmf_is_not_ram_whatever_the_host_says() {
        for end in [4094, 4096, 4100] {
            let ram = map(&[(0, end)]);
            let layout = plan(&ram, 64 * MIB).unwrap();
            let guest = layout.guest_ram(&ram);
            for range in guest.ranges().chain([layout.reserved]) {
                assert!(range.end <= UEFI.start || range.start >= UEFI.end);
            }
            assert!(layout.record.end - layout.record.start >= 2 * guest.end() / PAGE);
        }
    }

    #[test]
    fn an_epc_that_does_not_fit_is_refused_with_the_sizes() {
        let ram = map(&[(0, 512)]);
        let message = plan(&ram, 1024 * MIB).unwrap_err().to_string();
        assert!(message.contains("EPC of 1024 MiB") && message.contains("512 MiB of memory"));
        assert!(
            plan(&ram, 400 * MIB).is_err(),
            "too little is left for the guest"
        );
        assert!(plan(&ram, u64::MAX - (PAGE - 1)).is_err());
    }

    #[test]
    fn odd_launches_are_refused() {
        assert_eq!(
            plan(&map(&[(0, 512)]), 0).err(),
            Some(LayoutError::EpcNotPages(0))
        );
        assert_eq!(
            plan(&map(&[(0, 512)]), 5000).err(),
            Some(LayoutError::EpcNotPages(5000))
        );
        assert_eq!(
            plan(&map(&[(130, 512)]), MIB).err(),
            Some(LayoutError::NoFixedMemory)
        );
    }
}
