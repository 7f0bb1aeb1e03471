//! Waiting for a condition, with a time-out.

use std::time::{Duration, Instant};

/// How long a command or a condition may take, unless its caller gives another time.
pub const TIMEOUT: Duration = Duration::from_secs(180);

/// Polls until `holds` gives true. It panics after [`TIMEOUT`], and names `what` it waited for.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
