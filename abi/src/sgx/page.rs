//! SECINFO: the type and permissions of an enclave page.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of an enclave page.
pub const PAGE_SIZE: u64 = 4096;

/// The page types that software can name. SECS and version arrays are not pages here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum PageType {
    /// A thread control structure.
    Tcs = 1,
    /// Code or data.
    Reg = 2,
    /// A page that is to be removed.
    Trim = 4,
}

bitflags::bitflags! {
    /// SECINFO.FLAGS. Bits 15:8 hold the [`PageType`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SecInfoFlags: u64 {
        /// The page can be read.
        const R = 1 << 0;
        /// The page can be written.
        const W = 1 << 1;
        /// The page can be executed.
        const X = 1 << 2;
        /// `EAUG` added the page, and the enclave has not accepted it.
        const PENDING = 1 << 3;
        /// `EMODT` changed its type, and the enclave has not accepted that.
        const MODIFIED = 1 << 4;
        /// `EMODPR` restricted it, and the enclave has not accepted that.
        const PR = 1 << 5;
        /// The bits of the [`PageType`].
        const TYPE = 0xff00;
    }
}

impl SecInfoFlags {
    /// Read and write.
    pub const RW: Self = Self::R.union(Self::W);
    /// All three permissions.
    pub const RWX: Self = Self::RW.union(Self::X);

    /// The type in bits 15:8, if software can name it.
    pub const fn page_type(self) -> Option<PageType> {
        match (self.bits() >> 8) as u8 {
            1 => Some(PageType::Tcs),
            2 => Some(PageType::Reg),
            4 => Some(PageType::Trim),
            _ => None,
        }
    }

    /// The same flags with another type.
    pub const fn with_type(self, page_type: PageType) -> Self {
        Self::from_bits_retain(self.difference(Self::TYPE).bits() | (page_type as u64) << 8)
    }
}

/// SECINFO, as an enclave gives it to a leaf.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SecInfo {
    /// The [`SecInfoFlags`].
    pub flags: u64,
    /// Reserved.
    pub reserved: [u64; 7],
}

const _: () = assert!(size_of::<SecInfo>() == 64);
