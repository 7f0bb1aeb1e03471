//! Which guest-physical addresses are RAM.

use core::fmt;
use core::ops::Range;
use nestedsgx_abi::snp::PAGE;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The address below which the firmware maps, and so supports, RAM.
pub const ADDRESS_LIMIT: u64 = 4 << 40;
/// How many ranges the host may list. The map has room for the holes that the firmware makes.
const HOST_RANGES: usize = 24;

/// The reasons for which the host's memory map is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapError {
    /// It has too many ranges of RAM.
    TooManyRanges,
    /// Its ranges overlap or are out of order.
    Overlap,
    /// It has RAM above [`ADDRESS_LIMIT`].
    OutOfReach,
}

impl fmt::Display for MapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyRanges => write!(f, "has more than {HOST_RANGES} ranges of RAM"),
            Self::Overlap => write!(f, "has ranges that overlap or are out of order"),
            Self::OutOfReach => write!(f, "has RAM above {} TiB", ADDRESS_LIMIT >> 40),
        }
    }
}

/// One entry of the host's memory map: an `IGVM_VHS_MEMORY_MAP_ENTRY`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IgvmEntry {
    /// The number of the first page.
    pub first_page: u64,
    /// The number of pages.
    pub pages: u64,
    /// The type of memory. 0 is RAM.
    pub kind: u16,
    /// Flags and reserved bytes, which the firmware ignores.
    pub flags: [u16; 3],
}

/// Ranges in ascending order that neither overlap nor touch.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct MemoryMap {
    count: u64,
    ranges: [[u64; 2]; 64],
}

impl Default for MemoryMap {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl MemoryMap {
    /// Reads the host's list, which ends at an empty entry.
    pub fn from_igvm(entries: &[IgvmEntry]) -> Result<Self, MapError> {
        let mut map = Self::default();
        let listed = entries.iter().take_while(|entry| entry.pages != 0);
        for entry in listed.filter(|entry| entry.kind == 0) {
            let end = entry.first_page.checked_add(entry.pages);
            let end = end
                .filter(|&end| end <= ADDRESS_LIMIT / PAGE)
                .ok_or(MapError::OutOfReach)?;
            if entry.first_page * PAGE < map.end() {
                return Err(MapError::Overlap);
            }
            map.push(entry.first_page * PAGE..end * PAGE);
            if map.count as usize > HOST_RANGES {
                return Err(MapError::TooManyRanges);
            }
        }
        Ok(map)
    }

    /// Appends a range that begins at or above [`end`](Self::end).
    pub fn push(&mut self, range: Range<u64>) {
        let count = self.count as usize;
        if range.is_empty() {
            return;
        }
        if count > 0 && self.end() == range.start {
            self.ranges[count - 1][1] = range.end;
        } else {
            self.ranges[count] = [range.start, range.end];
            self.count += 1;
        }
    }

    /// The ranges, in ascending order.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + '_ {
        self.ranges[..self.count as usize]
            .iter()
            .map(|&[start, end]| start..end)
    }

    /// The end of the last range, or 0.
    pub fn end(&self) -> u64 {
        self.ranges().next_back().map_or(0, |range| range.end)
    }

    /// The size of all the ranges.
    pub fn bytes(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    /// Whether `part` lies within one range.
    pub fn contains(&self, part: &Range<u64>) -> bool {
        self.ranges()
            .any(|range| range.start <= part.start && part.end <= range.end)
    }

    /// The same map with a hole in it.
    pub fn without(&self, hole: &Range<u64>) -> Self {
        let mut rest = Self::default();
        for range in self.ranges() {
            rest.push(range.start..range.end.min(hole.start));
            rest.push(range.start.max(hole.end)..range.end);
        }
        rest
    }

    /// The highest place for `bytes` that begins at a multiple of `alignment`.
    pub fn highest_fit(&self, bytes: u64, alignment: u64) -> Option<Range<u64>> {
        self.ranges().rev().find_map(|range| {
            let start = range.end.checked_sub(bytes)? / alignment * alignment;
            (start >= range.start).then_some(start..start + bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(list: &[(u64, u64, u16)]) -> Result<Vec<Range<u64>>, MapError> {
        let entry = |&(first_page, pages, kind)| IgvmEntry {
            first_page,
            pages,
            kind,
            flags: [0; 3],
        };
        let entries: Vec<IgvmEntry> = list.iter().map(entry).collect();
        MemoryMap::from_igvm(&entries).map(|map| map.ranges().collect())
    }

    #[test]
    fn only_ram_is_kept_and_neighbours_are_joined() {
        let list = [
            (0, 2, 0),
            (2, 2, 0),
            (4, 1, 1),
            (5, 1, 0),
            (0, 0, 0),
            (9, 1, 0),
        ];
        assert_eq!(read(&list), Ok(vec![0..0x4000, 0x5000..0x6000]));
    }

    #[test]
    fn a_map_that_lists_an_address_twice_is_refused() {
        assert_eq!(read(&[(0, 4, 0), (3, 4, 0)]), Err(MapError::Overlap));
        assert_eq!(read(&[(8, 4, 0), (0, 9, 0)]), Err(MapError::Overlap));
    }

    #[test]
    fn a_map_past_the_limits_is_refused() {
        assert_eq!(read(&[(u64::MAX, 2, 0)]), Err(MapError::OutOfReach));
        assert_eq!(read(&[(1 << 52, 1, 0)]), Err(MapError::OutOfReach));
        let many: Vec<_> = (0..170).map(|n| (n * 2, 1, 0)).collect();
        assert_eq!(read(&many), Err(MapError::TooManyRanges));
    }
}
