//! Errors, by who is to blame: a call is refused, or an enclave thread takes a fault.

use crate::platform::{NoEntropy, NotGuestMemory};
use nestedsgx_abi::protocol::{need, page_fault, status, vector};
use nestedsgx_abi::sgx::ErrorCode;

/// The reasons for which a call from the guest fails. Each stands for a [`status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The call did part of its work.
    Incomplete,
    /// No call has this number.
    UnsupportedCall,
    /// An address is not of the guest's memory.
    InvalidAddress,
    /// An argument is malformed or out of range.
    InvalidParameter,
    /// The call cannot be served with these inputs.
    InvalidRequest,
    /// The call cannot be served now.
    Busy,
    /// The leaf returned this error.
    Sgx(ErrorCode),
    /// On Intel the leaf would raise #GP.
    GeneralProtection,
    /// On Intel the leaf would raise #PF.
    WrongPage,
    /// The page is evicted.
    NotResident,
    /// No EPC frame is free.
    NoEpc,
    /// The monitor has no room for its own records.
    NoMemory,
    /// No enclave has this number.
    NoEnclave,
    /// The page was used lately, and was spared.
    RecentlyUsed,
    /// The AMD-SP or the random numbers failed.
    Unavailable,
    /// One of [`refusal`](nestedsgx_abi::protocol::migration::refusal).
    Migration(u32),
}

impl Refusal {
    #[inline]
    pub(crate) fn status_of(result: Result<(), Self>) -> u32 {
        result.map_or_else(Self::status, |()| status::SUCCESS)
    }

    /// The status that the guest gets.
    pub const fn status(self) -> u32 {
        match self {
            Self::Incomplete => status::INCOMPLETE,
            Self::UnsupportedCall => status::UNSUPPORTED_CALL,
            Self::InvalidAddress => status::INVALID_ADDRESS,
            Self::InvalidParameter => status::INVALID_PARAMETER,
            Self::InvalidRequest => status::INVALID_REQUEST,
            Self::Busy => status::BUSY,
            Self::Sgx(code) => status::SGX_ERROR + code as u32,
            Self::GeneralProtection => status::GENERAL_PROTECTION,
            Self::WrongPage => status::WRONG_PAGE,
            Self::NotResident => status::NOT_RESIDENT,
            Self::NoEpc => status::NO_EPC,
            Self::NoMemory => status::NO_MEMORY,
            Self::NoEnclave => status::NO_ENCLAVE,
            Self::RecentlyUsed => status::RECENTLY_USED,
            Self::Unavailable => status::UNAVAILABLE,
            Self::Migration(status) => status,
        }
    }
}

impl From<NotGuestMemory> for Refusal {
    fn from(_: NotGuestMemory) -> Self {
        Self::InvalidAddress
    }
}

impl From<NoEntropy> for Refusal {
    fn from(_: NoEntropy) -> Self {
        Self::Unavailable
    }
}

impl From<ErrorCode> for Refusal {
    fn from(code: ErrorCode) -> Self {
        Self::Sgx(code)
    }
}

/// An architectural exception for a thread, and what the driver could do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub vector: u8,
    pub error_code: u32,
    pub address: u64,
    pub need: u32,
}

impl Fault {
    pub const GP: Self = Self::plain(vector::GP);
    pub const UD: Self = Self::plain(vector::UD);

    pub const fn plain(vector: u8) -> Self {
        Self {
            vector,
            error_code: 0,
            address: 0,
            need: need::NOTHING,
        }
    }

    pub const fn page(address: u64, error_code: u32, need: u32) -> Self {
        Self {
            vector: vector::PF,
            error_code: error_code | page_fault::USER,
            address,
            need,
        }
    }
}

/// Fails with `error` unless `condition` holds, so that a leaf reads as its list of checks.
pub(crate) fn require<E>(condition: bool, error: E) -> Result<(), E> {
    /// Tells the compiler which way to lay the code out.
    #[cold]
    fn rarely() {}

    if condition {
        return Ok(());
    }
    rarely();
    Err(error)
}

/// The check that reserved fields get.
pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}
