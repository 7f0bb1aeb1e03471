//! What an OVMF image asks of the code that starts it (edk2's `OvmfPkg/ResetVector`).
//!
//! The stub and `nestedsgx launch` use this. None of it runs at VMPL0.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

use core::fmt;
use core::ops::Range;
use nestedsgx_abi::snp::PAGE;
use nestedsgx_svsm_core::launch::{FIXED, Handover, UEFI};
use nestedsgx_svsm_core::memory_map::IgvmEntry;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, KnownLayout};

#[cfg(test)]
mod tests;

/// The room for an image, which must end where this does.
pub const PLACE: Range<u64> = UEFI;
pub const BYTES: usize = (PLACE.end - PLACE.start) as usize;
/// OVMF puts its PCI devices here, whatever its memory map says.
const PCI_WINDOW: Range<u64> = 2 << 30..4 << 30;

/// The RAM that an image may claim before it starts.
const LOW_RAM: Range<u64> = 1 << 20..FIXED.start;
const MAX_SECTIONS: usize = 64;
const MAP_ENTRIES: usize = 8;
/// What follows the table of GUIDs.
const RESET_VECTOR_BYTES: usize = 32;

type Guid = [u8; 16];
const TABLE: Guid = *b"\xde\x82\xb5\x96\xb2\x1f\xf7\x45\xba\xea\xa3\x66\xc5\x5a\x08\x2d";
const SEV_METADATA: Guid = *b"\x66\x65\x88\xdc\x4a\x98\x98\x47\xa7\x5e\x55\x85\xa7\xbf\x67\xcc";
const IGVM_METADATA: Guid = *b"\x0e\xa7\x4f\x78\x76\x31\x77\x46\x8a\x20\x04\xb6\x86\x99\xe3\x74";

mod kind {
    pub const MEMORY: u32 = 1;
    pub const SECRETS: u32 = 2;
    pub const CPUID: u32 = 3;
    pub const CALLING_AREA: u32 = 4;
    pub const PARAMETER_AREA: u32 = 0x100;
    /// Its start counts from the parameter area's.
    pub const MEMORY_MAP: u32 = 0x101;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    NotOvmf,
    TooOld,
    Damaged,
    NoLowRam,
    RamInPciWindow,
    TooManyRanges,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotOvmf => "it does not end in OVMF's table of GUIDs; give an OVMF.fd",
            Self::TooOld => {
                "it cannot run under an SVSM with an IGVM memory map; give an OVMF.fd of \
                 edk2-stable202605 or later"
            }
            Self::Damaged => {
                "its SEV or IGVM metadata is damaged, or names memory that it cannot have"
            }
            Self::NoLowRam => "the first 128 MiB are not all RAM",
            Self::RamInPciWindow => {
                "there is RAM between 2 and 4 GiB; give QEMU -machine max-ram-below-4g=2G"
            }
            Self::TooManyRanges => "the host's RAM is in too many ranges for its memory map",
        })
    }
}

impl core::error::Error for Error {}

/// It follows its entry, and the length counts both.
#[derive(FromBytes)]
#[repr(C)]
struct Trailer {
    length: U16,
    guid: Guid,
}

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    signature: [u8; 4],
    _length: U32,
    version: U32,
    sections: U32,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Section {
    start: U32,
    bytes: U32,
    kind: U32,
}

impl Section {
    fn range(&self) -> Range<u64> {
        let start = u64::from(self.start.get());
        start..start + u64::from(self.bytes.get())
    }
}

fn holds(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The contents of the entry with this GUID, among those that `entries` ends in.
fn entry(mut entries: &[u8], guid: Guid) -> Option<&[u8]> {
    loop {
        let (rest, trailer) = Trailer::read_from_suffix(entries).ok()?;
        let bytes = usize::from(trailer.length.get()).checked_sub(size_of::<Trailer>())?;
        let contents;
        (entries, contents) = rest.split_at(rest.len().checked_sub(bytes)?);
        if trailer.guid == guid {
            return Some(contents);
        }
    }
}

/// `pointer` is their header's distance from the end of the image.
fn sections<'a>(image: &'a [u8], pointer: &[u8], signature: &[u8; 4]) -> Option<&'a [Section]> {
    let distance = U32::read_from_bytes(pointer).ok()?.get() as usize;
    let (header, rest) =
        Header::read_from_prefix(&image[image.len().checked_sub(distance)?..]).ok()?;
    let count = header.sections.get() as usize;
    if header.signature != *signature || header.version != 1 || count > MAX_SECTIONS {
        return None;
    }
    Some(<[Section]>::ref_from_prefix_with_elems(rest, count).ok()?.0)
}

fn find(sections: &[Section], kind: u32) -> Result<Range<u64>, Error> {
    let found = sections.iter().find(|section| section.kind == kind);
    found.map(Section::range).ok_or(Error::TooOld)
}

/// Each address lies in one of [`sections`](Self::sections), and the first three have a page there.
pub struct Ovmf<'a> {
    sections: &'a [Section],
    pub secrets: u64,
    pub cpuid: u64,
    pub calling_area: u64,
    /// It has room for [`memory_map`](Self::memory_map).
    pub map_area: Range<u64>,
}

impl<'a> Ovmf<'a> {
    pub fn parse(image: &'a [u8]) -> Result<Self, Error> {
        let before_reset_vector = &image[..image.len().saturating_sub(RESET_VECTOR_BYTES)];
        let table = Trailer::read_from_suffix(before_reset_vector)
            .ok()
            .filter(|(_, trailer)| trailer.guid == TABLE)
            .and_then(|_| entry(before_reset_vector, TABLE))
            .ok_or(Error::NotOvmf)?;
        let metadata = |guid: Guid, signature: &[u8; 4]| {
            let pointer = entry(table, guid).ok_or(Error::TooOld)?;
            sections(image, pointer, signature).ok_or(Error::Damaged)
        };
        let (sev, igvm) = (
            metadata(SEV_METADATA, b"ASEV")?,
            metadata(IGVM_METADATA, b"IGVM")?,
        );

        for (index, section) in sev.iter().enumerate() {
            let range = section.range();
            if range.is_empty()
                || (range.start | range.end) % PAGE != 0
                || !holds(&LOW_RAM, &range)
                || sev[..index]
                    .iter()
                    .any(|other| overlap(&other.range(), &range))
            {
                return Err(Error::Damaged);
            }
        }
        let (base, map) = (
            find(igvm, kind::PARAMETER_AREA)?.start,
            find(igvm, kind::MEMORY_MAP)?,
        );
        let map_area = base + map.start..base + map.end;
        let mut memory = sev.iter().filter(|section| section.kind == kind::MEMORY);
        if map.end - map.start < size_of::<[IgvmEntry; MAP_ENTRIES]>() as u64
            || !memory.any(|section| holds(&section.range(), &map_area))
        {
            return Err(Error::Damaged);
        }
        Ok(Self {
            sections: sev,
            secrets: find(sev, kind::SECRETS)?.start,
            cpuid: find(sev, kind::CPUID)?.start,
            calling_area: find(sev, kind::CALLING_AREA)?.start,
            map_area,
        })
    }

    /// The RAM that must be validated, and no other. They are whole pages, and do not overlap.
    pub fn sections(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.sections.iter().map(Section::range)
    }

    /// What OVMF reads in place of QEMU's map, which has the firmware and the EPC as RAM.
    pub fn memory_map(&self, handover: &Handover) -> Result<[IgvmEntry; MAP_ENTRIES], Error> {
        const RAM: u16 = 0;
        const RESERVED: u16 = 1;
        if !handover.ram.contains(&(0..FIXED.start)) {
            return Err(Error::NoLowRam);
        }
        // The stub's pages stay out too: they are validated or shared, and one is a VMSA.
        let (ram, reserved) = (
            handover.ram.without(&FIXED),
            handover.reserved.without(&FIXED),
        );
        let all = (ram.ranges().map(|range| (range, RAM))).chain(
            reserved
                .ranges()
                .chain([FIXED])
                .map(|range| (range, RESERVED)),
        );

        let mut map = <[IgvmEntry; MAP_ENTRIES]>::new_zeroed();
        let mut count = 0;
        for (range, kind) in all {
            if overlap(&range, &PCI_WINDOW) {
                return Err(Error::RamInPciWindow);
            }
            // An empty entry must end the list.
            *map[..MAP_ENTRIES - 1]
                .get_mut(count)
                .ok_or(Error::TooManyRanges)? = IgvmEntry {
                first_page: range.start / PAGE,
                pages: (range.end - range.start) / PAGE,
                kind,
                flags: [0; 3],
            };
            count += 1;
        }
        map[..count].sort_unstable_by_key(|entry| entry.first_page);
        Ok(map)
    }
}
