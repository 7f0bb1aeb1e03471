//! SECINFO: the type and permissions of an enclave page.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const PAGE_SIZE: u64 = 4096;

/// The page types that software can name. SECS and version arrays are not pages here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PageType {
    Tcs = 1,
    Reg = 2,
    Trim = 4,
}

bitflags::bitflags! {
    /// SECINFO.FLAGS. Bits 15:8 hold the [`PageType`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SecInfoFlags: u64 {
        const R = 1 << 0;
        const W = 1 << 1;
        const X = 1 << 2;
        const PENDING = 1 << 3;
        const MODIFIED = 1 << 4;
        const PR = 1 << 5;
        const TYPE = 0xff00;
    }
}

impl SecInfoFlags {
    pub const RW: Self = Self::R.union(Self::W);
    pub const RWX: Self = Self::RW.union(Self::X);

    pub const fn page_type(self) -> Option<PageType> {
        match (self.bits() >> 8) as u8 {
            1 => Some(PageType::Tcs),
            2 => Some(PageType::Reg),
            4 => Some(PageType::Trim),
            _ => None,
        }
    }

    pub const fn with_type(self, page_type: PageType) -> Self {
        Self::from_bits_retain(self.difference(Self::TYPE).bits() | (page_type as u64) << 8)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SecInfo {
    pub flags: u64,
    pub reserved: [u64; 7],
}

const _: () = assert!(size_of::<SecInfo>() == 64);
