//! `libsgx_dcap_ql.so.1` for a NestedSGX guest. The monitor is the quoting enclave, so there is
//! nothing to load, and the calls that configure Intel's enclaves succeed without effect.

use std::ffi::{c_char, c_void};
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use nestedsgx_quote_frame as frame;
use nestedsgx_quoting::{Device, MAX_QUOTE_SIZE};

const _: () = assert!(MAX_QUOTE_SIZE == frame::QUOTE_SIZE);

/// The values of Intel's `quote3_error_t` that this library returns.
#[repr(u32)]
pub enum Status {
    Success = 0,
    Unexpected = 0xe001,
    InvalidParameter = 0xe002,
    InterfaceUnavailable = 0xe00d,
    InvalidReport = 0xe015,
    InvalidPrivilege = 0xe035,
}

/// Intel's library exports these settings of its trace. This one does not read them.
#[unsafe(export_name = "sgx_trace_loglevel")]
pub static TRACE_LEVEL: AtomicI32 = AtomicI32::new(0);
#[unsafe(export_name = "sgx_trace_logger_callback")]
pub static TRACE_CALLBACK: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// The code loses the cause, so that goes to standard error, as Intel's own log does.
fn status(result: io::Result<()>) -> Status {
    let Err(error) = result else {
        return Status::Success;
    };
    let _ = writeln!(io::stderr(), "libsgx_dcap_ql (NestedSGX): {error}");
    match error.kind() {
        ErrorKind::InvalidInput => Status::InvalidReport,
        ErrorKind::NotFound => Status::InterfaceUnavailable,
        ErrorKind::PermissionDenied => Status::InvalidPrivilege,
        _ => Status::Unexpected,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qe_get_target_info(target: Option<&mut [u8; 512]>) -> Status {
    let Some(target) = target else {
        return Status::InvalidParameter;
    };
    let info = Device::open().and_then(|device| device.target_info());
    status(info.map(|info| *target = info))
}

/// Whether the caller is Open Enclave, which needs quotes in a frame. It has loaded the quote
/// provider by now, which other callers leave to this library.
fn wants_frame() -> bool {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: the name is terminated, and with RTLD_NOLOAD no library's code runs.
    let provider = unsafe { libc::dlopen(c"libdcap_quoteprov.so".as_ptr(), flags) };
    // SAFETY: it gives back the reference that `dlopen` has just taken.
    !provider.is_null() && unsafe { libc::dlclose(provider) } == 0
}

/// A quote's size depends on the policy and the host's certificates, so this gives the largest.
#[unsafe(no_mangle)]
pub extern "C" fn sgx_qe_get_quote_size(size: Option<&mut u32>) -> Status {
    size.map_or(Status::InvalidParameter, |size| {
        *size = if wants_frame() {
            frame::SIZE
        } else {
            MAX_QUOTE_SIZE
        } as u32;
        Status::Success
    })
}

/// Fills the buffer with the quote and then zeros, which verifiers accept.
///
/// # Safety
///
/// `buffer` is null or has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sgx_qe_get_quote(
    report: Option<&[u8; 432]>,
    size: u32,
    buffer: *mut u8,
) -> Status {
    let (Some(report), false) = (report, buffer.is_null()) else {
        return Status::InvalidParameter;
    };
    let framed = |quote: Vec<u8>| match size as usize == frame::SIZE && wants_frame() {
        true => frame::wrap(&quote).unwrap_or(quote),
        false => quote,
    };
    match Device::open()
        .and_then(|device| device.quote(report))
        .map(framed)
    {
        Ok(quote) if quote.len() > size as usize => Status::InvalidParameter,
        // SAFETY: the caller has room for `size` bytes, and the quote is no longer.
        Ok(quote) => unsafe {
            buffer.write_bytes(0, size as usize);
            buffer.copy_from_nonoverlapping(quote.as_ptr(), quote.len());
            Status::Success
        },
        Err(error) => status(Err(error)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qe_set_enclave_load_policy(_policy: u32) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_qe_cleanup_by_policy() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_ql_set_path(_kind: u32, _path: *const c_char) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn sgx_ql_set_trace_callback(_logger: *const c_void, _level: u32) -> Status {
    Status::Success
}
