//! The calling convention and core protocol of the SVSM specification (AMD publication 58019).

use super::{PAGE, PageSize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const CORE_PROTOCOL: u32 = 0;
pub const CORE_VERSION: u32 = 1;

pub mod call {
    pub const REMAP_CA: u32 = 0;
    pub const PVALIDATE: u32 = 1;
    pub const CREATE_VCPU: u32 = 2;
    pub const DELETE_VCPU: u32 = 3;
    pub const DEPOSIT_MEM: u32 = 4;
    pub const WITHDRAW_MEM: u32 = 5;
    pub const QUERY_PROTOCOL: u32 = 6;
    pub const CONFIGURE_VTOM: u32 = 7;
}

pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const UNSUPPORTED_PROTOCOL: u32 = 0x8000_0001;
    pub const UNSUPPORTED_CALL: u32 = 0x8000_0002;
    pub const INVALID_ADDRESS: u32 = 0x8000_0003;
    pub const INVALID_PARAMETER: u32 = 0x8000_0005;
    pub const INVALID_REQUEST: u32 = 0x8000_0006;
    pub const BUSY: u32 = 0x8000_0007;
    /// Plus what `PVALIDATE` or `RMPADJUST` returned.
    pub const INSTRUCTION: u32 = 0x8000_1000;
    pub const FAIL_INUSE: u32 = INSTRUCTION + 3;
    pub const FAIL_SIZEMISMATCH: u32 = INSTRUCTION + 6;
    pub const FAIL_UNCHANGED: u32 = INSTRUCTION + 0x10;
}

/// Begins the list that `PVALIDATE` takes. The entries follow it, in the same page.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ListHeader {
    pub entries: u16,
    pub next: u16,
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PvalidateEntry {
    pub address: u64,
    pub size: PageSize,
    pub validate: bool,
    /// A page that is already in the wanted state is no error.
    pub ignore_unchanged: bool,
}

impl PvalidateEntry {
    /// `None` for reserved bits, or an address that is not aligned to the size.
    pub fn decode(word: u64) -> Option<Self> {
        let size = match word & 0xff3 {
            0 => PageSize::Small,
            1 => PageSize::Large,
            _ => return None,
        };
        let address = word & !(PAGE - 1);
        (address % size.bytes() == 0).then_some(Self {
            address,
            size,
            validate: word & 4 != 0,
            ignore_unchanged: word & 8 != 0,
        })
    }

    pub fn encode(self) -> u64 {
        let flags = (u64::from(self.validate) << 2) | (u64::from(self.ignore_unchanged) << 3);
        self.address | self.size as u64 | flags
    }
}
