//! The rest of what Intel's library exports, so that any program links. These calls need Intel's
//! enclaves, Intel's quotes or Intel's tokens, and each fails with Intel's code for that.
//!
//! Each function names its parameters only up to the last that it uses, which C's calling
//! convention allows.

use std::ffi::c_void;
use std::sync::atomic::{AtomicI32, AtomicPtr};

use crate::{QuoteResult, Status, log};

type Unused = *const c_void;

/// `TEE_AUTH_FAILURE` of `tee_policy_auth_result_t`.
const NOT_AUTHENTIC: i32 = 1;

/// Intel's settings for its trace, which this library does not read.
#[unsafe(export_name = "sgx_trace_loglevel")]
pub static TRACE_LEVEL: AtomicI32 = AtomicI32::new(0);
#[unsafe(export_name = "sgx_trace_logger_callback")]
pub static TRACE_CALLBACK: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

fn no_tdx() -> Status {
    log("TDX quotes are verified only by Intel's library");
    Status::QuoteFormatUnsupported
}

fn no_tokens() -> Status {
    log("there are no verification or appraisal tokens; call tee_verify_quote");
    Status::UnsupportedMode
}

/// A caller that looks only at the result must not find success there.
fn not_authentic(result: Option<&mut i32>) -> Status {
    if let Some(result) = result {
        *result = NOT_AUTHENTIC;
    }
    no_tokens()
}

#[unsafe(no_mangle)]
pub extern "C" fn tdx_qv_get_quote_supplemental_data_size() -> Status {
    no_tdx()
}

#[unsafe(no_mangle)]
pub extern "C" fn tdx_qv_verify_quote(
    _quote: Unused,
    _size: u32,
    _collateral: Unused,
    _at: i64,
    expired: Option<&mut u32>,
    result: Option<&mut u32>,
) -> Status {
    if let Some(expired) = expired {
        *expired = 1;
    }
    if let Some(result) = result {
        *result = QuoteResult::Unspecified as u32;
    }
    no_tdx()
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_get_fmspc_from_quote() -> Status {
    log("only Intel's processors have an FMSPC");
    Status::CertificationDataUnsupported
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qv_get_qve_identity() -> Status {
    log("there is no quote verification enclave");
    Status::NoQveIdentity
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_verify_quote_qvt() -> Status {
    no_tokens()
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_appraise_verification_token() -> Status {
    no_tokens()
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_authenticate_appraisal_result(
    _token: Unused,
    _policies: Unused,
    result: Option<&mut i32>,
) -> Status {
    not_authentic(result)
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_authenticate_appraisal_result_ex(
    _quote: Unused,
    _size: u32,
    _token: Unused,
    _policies: Unused,
    _identity: Unused,
    _mapping: Unused,
    result: Option<&mut i32>,
) -> Status {
    not_authentic(result)
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_authenticate_policy_owner(
    _quote: Unused,
    _size: u32,
    _token: Unused,
    _keys: Unused,
    _key_count: u32,
    _identity: Unused,
    _mapping: Unused,
    result: Option<&mut i32>,
) -> Status {
    not_authentic(result)
}

// Nothing is ever loaded or handed out, so the last four have nothing to do.

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qae_set_enclave_load_policy() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qv_free_qve_identity() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_free_verify_quote_qvt() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn tee_free_appraisal_token() -> Status {
    Status::Success
}
