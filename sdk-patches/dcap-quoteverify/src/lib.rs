//! `libsgx_dcap_quoteverify.so.1` for NestedSGX quotes. It runs on any machine, and offline.
//!
//! There is no quote verification enclave, no Intel collateral and no supplemental data.

mod judge;
#[cfg(test)]
mod tests;
mod unsupported;

use std::ffi::{c_char, c_void};
use std::io::{self, Write};

use judge::{Refusal, judge};

/// The values of Intel's `quote3_error_t` that this library returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Status {
    Success = 0,
    InvalidParameter = 0xe002,
    FileAccessError = 0xe006,
    NoCollateral = 0xe01b,
    CertificationDataUnsupported = 0xe01c,
    QuoteFormatUnsupported = 0xe01d,
    InvalidSignature = 0xe01f,
    TcbMismatch = 0xe024,
    ChainExpired = 0xe02d,
    Revoked = 0xe031,
    NoQveIdentity = 0xe037,
    UnsupportedMode = 0xe03e,
}

/// The values of Intel's `sgx_ql_qv_result_t` that this library gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum QuoteResult {
    Ok = 0,
    OutOfDate = 0xa002,
    InvalidSignature = 0xa004,
    Revoked = 0xa005,
    Unspecified = 0xa006,
}

fn log(message: &str) {
    let _ = writeln!(
        io::stderr(),
        "libsgx_dcap_quoteverify (NestedSGX): {message}"
    );
}

/// Succeeds only with the results "OK" and "out of date". Warnings and the reason for a refusal go
/// to standard error.
///
/// # Safety
///
/// `quote` is null or points to `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tee_verify_quote(
    quote: *const u8,
    size: u32,
    _collateral: *const c_void,
    at: i64,
    expired: Option<&mut u32>,
    result: Option<&mut u32>,
    enclave_report: *const c_void,
    _supplemental: *const c_void,
) -> Status {
    let Some(result) = result else {
        return Status::InvalidParameter;
    };
    *result = QuoteResult::Unspecified as u32;
    let (Some(expired), Ok(at @ 1..), false) = (expired, u64::try_from(at), quote.is_null()) else {
        return Status::InvalidParameter;
    };
    let outcome = if enclave_report.is_null() {
        // SAFETY: it is not null, so the caller vouches for `size` bytes.
        judge(
            unsafe { std::slice::from_raw_parts(quote, size as usize) },
            at,
        )
    } else {
        let reason = "there is no quote verification enclave; pass NULL for its report";
        Err(Refusal::new(Status::UnsupportedMode, reason))
    };
    *expired = outcome.is_err().into();
    match outcome {
        Ok((accepted, warnings)) => {
            for warning in warnings {
                log(&format!("note: {warning}"));
            }
            *result = accepted as u32;
            Status::Success
        }
        Err(refusal) => {
            log(&refusal.reason);
            *result = refusal.result as u32;
            refusal.status
        }
    }
}

/// # Safety
///
/// As for [`tee_verify_quote`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sgx_qv_verify_quote(
    quote: *const u8,
    size: u32,
    collateral: *const c_void,
    at: i64,
    expired: Option<&mut u32>,
    result: Option<&mut u32>,
    enclave_report: *const c_void,
    _supplemental_size: u32,
    supplemental: *const c_void,
) -> Status {
    // SAFETY: the same contract.
    unsafe {
        tee_verify_quote(
            quote,
            size,
            collateral,
            at,
            expired,
            result,
            enclave_report,
            supplemental,
        )
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qv_get_quote_supplemental_data_size(size: Option<&mut u32>) -> Status {
    size.map_or(Status::InvalidParameter, |size| {
        *size = 0;
        Status::Success
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_get_supplemental_data_version_and_size(
    _quote: *const u8,
    _quote_size: u32,
    version: Option<&mut u32>,
    size: Option<&mut u32>,
) -> Status {
    if version.is_none() && size.is_none() {
        return Status::InvalidParameter;
    }
    version.into_iter().chain(size).for_each(|value| *value = 0);
    Status::Success
}

/// Gives no collateral, which the verification calls accept.
#[unsafe(no_mangle)]
pub extern "C" fn tee_qv_get_collateral(
    _quote: *const u8,
    _quote_size: u32,
    collateral: Option<&mut *mut u8>,
    size: Option<&mut u32>,
) -> Status {
    let (Some(collateral), Some(size)) = (collateral, size) else {
        return Status::InvalidParameter;
    };
    (*collateral, *size) = (std::ptr::null_mut(), 0);
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_qv_free_collateral(_collateral: *mut u8) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qv_set_enclave_load_policy(_policy: u32) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qv_set_path(_kind: u32, _path: *const c_char) -> Status {
    Status::Success
}
