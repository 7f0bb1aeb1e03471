//! The C API. nestedsgx_verify.h documents each function.
//!
//! Every function takes NULL for any pointer. Otherwise a pointer must be what the header says:
//! a live object from this library, a terminated string, or `size` readable bytes.

#![expect(
    clippy::missing_safety_doc,
    reason = "the one contract is stated above"
)]

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use nestedsgx_attest::kds::{AMD_URL, KeyServer};
use nestedsgx_attest::{Collateral, Verdict, Verifier};

pub struct Handle {
    verifier: Verifier,
    errors: Vec<CString>,
}

pub struct Answer {
    verdict: Verdict,
    cause: Option<CString>,
    text: CString,
    json: CString,
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

unsafe fn string<'a>(pointer: *const c_char) -> Result<&'a CStr, String> {
    if pointer.is_null() {
        return Err("a string is NULL".into());
    }
    // SAFETY: the caller's string is terminated.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

unsafe fn bytes<'a>(pointer: *const c_void, size: usize) -> &'a [u8] {
    if pointer.is_null() {
        return &[];
    }
    // SAFETY: the caller's buffer has `size` bytes.
    unsafe { std::slice::from_raw_parts(pointer.cast(), size) }
}

fn path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

fn configure(
    handle: Option<&mut Handle>,
    change: impl FnOnce(&mut Verifier) -> Result<(), Box<dyn std::error::Error>>,
) -> *const c_char {
    let Some(handle) = handle else {
        return c"the verifier is NULL".as_ptr();
    };
    let Err(error) = change(&mut handle.verifier) else {
        return ptr::null();
    };
    handle.errors.push(c_string(&error.to_string()));
    handle.errors[handle.errors.len() - 1].as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verifier_new() -> Box<Handle> {
    Box::new(Handle {
        verifier: Verifier::new(),
        errors: Vec::new(),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verifier_free(_: Option<Box<Handle>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verifier_expect(
    handle: Option<&mut Handle>,
    name: *const c_char,
    value: *const c_char,
) -> *const c_char {
    // SAFETY: both are strings or NULL.
    let (name, value) = unsafe { (string(name), string(value)) };
    configure(handle, |verifier| {
        Ok(verifier.expect(name?.to_str()?, &[value?.to_str()?])?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verifier_expect_toml(
    handle: Option<&mut Handle>,
    toml: *const c_char,
) -> *const c_char {
    // SAFETY: it is a string or NULL.
    let toml = unsafe { string(toml) };
    configure(handle, |verifier| {
        Ok(verifier.expect_toml(toml?.to_bytes())?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verifier_add_certs(
    handle: Option<&mut Handle>,
    certs: *const c_void,
    size: usize,
) -> *const c_char {
    // SAFETY: it has `size` bytes or is NULL.
    let certs = unsafe { bytes(certs, size) };
    configure(handle, |verifier| {
        verifier.collateral.extend(Collateral::parse(certs)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verifier_load_certs(
    handle: Option<&mut Handle>,
    name: *const c_char,
) -> *const c_char {
    // SAFETY: it is a string or NULL.
    let name = unsafe { string(name) };
    configure(handle, |verifier| {
        verifier.collateral.extend(Collateral::load(path(name?))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verifier_fetch(
    handle: Option<&mut Handle>,
    url: *const c_char,
    cache: *const c_char,
) -> *const c_char {
    // SAFETY: both are strings or NULL.
    let (url, cache) = unsafe { (string(url), string(cache)) };
    configure(handle, |verifier| {
        let url = url.map_or(Ok(AMD_URL), CStr::to_str)?;
        verifier.key_server = Some(KeyServer::new(url, path(cache?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verifier_set_time(handle: Option<&mut Handle>, unix_seconds: u64) {
    if let Some(handle) = handle {
        handle.verifier.at = Some(unix_seconds);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nestedsgx_verify(
    handle: Option<&Handle>,
    evidence: *const c_void,
    size: usize,
) -> Box<Answer> {
    let verdict = match handle.map(|handle| (&handle.verifier, handle.errors.first())) {
        None => Verdict::unreadable("the verifier is NULL"),
        Some((_, Some(error))) => Verdict::unreadable(format!(
            "setting the verifier up failed: {}",
            error.to_string_lossy()
        )),
        // SAFETY: it has `size` bytes or is NULL.
        Some((verifier, None)) => verifier.verify(unsafe { bytes(evidence, size) }),
    };
    let json = verdict.to_json();
    Box::new(Answer {
        cause: json["cause"].as_str().map(c_string),
        text: c_string(&verdict.to_string()),
        json: c_string(&json.to_string()),
        verdict,
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_free(_: Option<Box<Answer>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_verified(answer: Option<&Answer>) -> bool {
    answer.is_some_and(|answer| answer.verdict.verified())
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_cause(answer: Option<&Answer>) -> *const c_char {
    let cause = answer.map_or(Some(c"malformed"), |answer| answer.cause.as_deref());
    cause.map_or(ptr::null(), CStr::as_ptr)
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_text(answer: Option<&Answer>) -> *const c_char {
    answer.map_or(ptr::null(), |answer| answer.text.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_json(answer: Option<&Answer>) -> *const c_char {
    answer.map_or(ptr::null(), |answer| answer.json.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_report_data(answer: Option<&Answer>) -> Option<&[u8; 64]> {
    Some(answer?.verdict.claims().ok()?.report_data())
}

#[unsafe(no_mangle)]
pub extern "C" fn nestedsgx_verdict_enclave(answer: Option<&Answer>) -> *const c_void {
    let body = answer.and_then(|answer| answer.verdict.claims().ok()?.enclave.as_ref());
    body.map_or(ptr::null(), |body| ptr::from_ref(body).cast())
}
