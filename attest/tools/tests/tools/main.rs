//! Measuring and signing.

mod enclave;
mod firmware;
mod policy;

#[track_caller]
fn assert_error<T>(result: anyhow::Result<T>, reason: &str) {
    let message = format!("{:#}", result.err().expect("an error"));
    assert!(message.contains(reason), "{message}");
}
