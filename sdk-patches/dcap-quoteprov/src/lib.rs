//! `libdcap_quoteprov.so`, which Open Enclave loads before it asks for any quote.
//!
//! Intel's fetches the collateral that Open Enclave calls endorsements. A NestedSGX quote carries
//! AMD's certificates itself, so this one gives a note that says so in each field.

use std::ffi::{CStr, c_char, c_void};

const NOTE: &CStr = c"NestedSGX: AMD's certificates are in the quote";

/// The values of Intel's `quote3_error_t` that this library returns.
#[repr(u32)]
pub enum Status {
    Success = 0,
    InvalidParameter = 0xe002,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Field {
    text: &'static c_char,
    size: u32,
}

/// Intel's `sgx_ql_qve_collateral_t`, version 1.
#[repr(C)]
pub struct Collateral {
    version: u32,
    tee_type: u32,
    fields: [Field; 7],
}

static COLLATERAL: Collateral = Collateral {
    version: 1,
    tee_type: 0,
    fields: [Field {
        // SAFETY: a C string has at least its terminator, and this one lives for ever.
        text: unsafe { &*NOTE.as_ptr() },
        size: NOTE.count_bytes() as u32 + 1,
    }; 7],
};

#[unsafe(no_mangle)]
pub extern "C" fn sgx_ql_get_quote_verification_collateral(
    _fmspc: *const u8,
    _fmspc_size: u16,
    _authority: *const c_char,
    collateral: Option<&mut *const Collateral>,
) -> Status {
    collateral.map_or(Status::InvalidParameter, |collateral| {
        *collateral = &COLLATERAL;
        Status::Success
    })
}

/// The collateral is static, so there is nothing to free.
#[unsafe(no_mangle)]
pub extern "C" fn sgx_ql_free_quote_verification_collateral(_: *const Collateral) -> Status {
    Status::Success
}

/// This library logs nothing. Open Enclave warns if the call is missing.
#[unsafe(no_mangle)]
pub extern "C" fn sgx_ql_set_logging_callback(_logger: *const c_void, _level: u32) -> Status {
    Status::Success
}
