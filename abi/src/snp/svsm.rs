//! The calling convention and core protocol of the SVSM specification (AMD publication 58019).

use super::{PAGE, PageSize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The number of the core protocol.
pub const CORE_PROTOCOL: u32 = 0;
/// The version of it that the firmware serves.
pub const CORE_VERSION: u32 = 1;

/// The call numbers of the core protocol.
pub mod call {
    /// Moves the caller's calling area.
    pub const REMAP_CA: u32 = 0;
    /// Validates or rescinds pages.
    pub const PVALIDATE: u32 = 1;
    /// Turns a page into a VMSA.
    pub const CREATE_VCPU: u32 = 2;
    /// Turns a VMSA back into a page.
    pub const DELETE_VCPU: u32 = 3;
    /// Gives the SVSM memory.
    pub const DEPOSIT_MEM: u32 = 4;
    /// Takes spare memory back.
    pub const WITHDRAW_MEM: u32 = 5;
    /// Gives the versions of a protocol.
    pub const QUERY_PROTOCOL: u32 = 6;
    /// Asks about, or sets, the virtual top of memory.
    pub const CONFIGURE_VTOM: u32 = 7;
}

/// The statuses that a call returns in EAX.
pub mod status {
    /// The call succeeded.
    pub const SUCCESS: u32 = 0;
    /// No protocol has this number.
    pub const UNSUPPORTED_PROTOCOL: u32 = 0x8000_0001;
    /// No call has this number.
    pub const UNSUPPORTED_CALL: u32 = 0x8000_0002;
    /// An address is not one that the caller may name.
    pub const INVALID_ADDRESS: u32 = 0x8000_0003;
    /// `SVSM_CALL_PENDING` has a reserved value.
    pub const INVALID_FORMAT: u32 = 0x8000_0004;
    /// An argument is malformed or out of range.
    pub const INVALID_PARAMETER: u32 = 0x8000_0005;
    /// The SVSM does not serve this request.
    pub const INVALID_REQUEST: u32 = 0x8000_0006;
    /// The call cannot be served now, and may be repeated.
    pub const BUSY: u32 = 0x8000_0007;
    /// The base to which the error of `PVALIDATE` or `RMPADJUST` is added.
    pub const INSTRUCTION: u32 = 0x8000_1000;
    /// The VMSA is in use.
    pub const FAIL_INUSE: u32 = INSTRUCTION + 3;
    /// The page has another size in the RMP.
    pub const FAIL_SIZEMISMATCH: u32 = INSTRUCTION + 6;
    /// The page was in the wanted state already.
    pub const FAIL_UNCHANGED: u32 = INSTRUCTION + 0x10;
    /// The instruction gave an error that the architecture does not define.
    pub const FAIL_UNKNOWN: u32 = INSTRUCTION + 0x11;
}

/// The header of the list that `PVALIDATE` takes. The entries follow it, in the same page.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ListHeader {
    /// The number of entries.
    pub entries: u16,
    /// The index of the first entry that is not done.
    pub next: u16,
    /// Reserved.
    pub reserved: u32,
}

/// One entry of that list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PvalidateEntry {
    /// The page's address.
    pub address: u64,
    /// The page's size.
    pub size: PageSize,
    /// Whether to validate the page, or to rescind it.
    pub validate: bool,
    /// Whether a page that is already in the wanted state counts as done.
    pub ignore_unchanged: bool,
}

impl PvalidateEntry {
    /// Reads an entry. It gives `None` for reserved bits, or an address that is not aligned to the
    /// size.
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

    /// The entry as a word of the list.
    pub fn encode(self) -> u64 {
        let flags = (u64::from(self.validate) << 2) | (u64::from(self.ignore_unchanged) << 3);
        self.address | self.size as u64 | flags
    }
}
