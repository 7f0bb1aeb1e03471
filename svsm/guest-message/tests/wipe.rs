//! A response holds a key in the clear. Looking at a dropped one takes `unsafe`, which the crate forbids.

#[allow(dead_code, reason = "only the response is used")]
#[path = "../src/wire.rs"]
mod wire;

use std::mem::ManuallyDrop;

use zerocopy::{FromZeros, IntoBytes};

#[test]
fn a_dropped_response_holds_no_key() {
    let mut response = ManuallyDrop::new(wire::Response::new_zeroed());
    response.as_mut_bytes().fill(0xa5);
    // SAFETY: it is dropped once, and is plain bytes, which stay initialised.
    unsafe { ManuallyDrop::drop(&mut response) };
    // The header has 0x60 bytes, and the key follows 0x20 bytes of status.
    assert_eq!(response.as_bytes()[0x80..0xa0], [0; 32]);
}
