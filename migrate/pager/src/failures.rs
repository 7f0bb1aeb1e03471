//! When a page counts as lost for good.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nestedsgx_migrate_core::driver::Name;

/// A page that nobody has asked for in this long is given a fresh start.
const MEMORY: Duration = Duration::from_secs(60);
/// However short the timeout, one bad answer ends nothing.
const LEAST_FAILURES: u32 = 3;

struct Failure {
    first: Instant,
    last: Instant,
    count: u32,
}

/// The copies for which a sub-host that answers has given nothing good.
pub struct Failures {
    timeout: Duration,
    copies: HashMap<Name, Failure>,
}

impl Failures {
    pub fn new(timeout: Duration) -> Self {
        let copies = HashMap::new();
        Self { timeout, copies }
    }

    /// Notes a bad answer, and says whether to give up.
    pub fn is_lost(&mut self, name: Name, now: Instant) -> bool {
        self.copies.retain(|_, failure| now - failure.last < MEMORY);
        let failure = self.copies.entry(name).or_insert(Failure {
            first: now,
            last: now,
            count: 0,
        });
        failure.last = now;
        failure.count += 1;
        failure.count >= LEAST_FAILURES && now - failure.first >= self.timeout
    }

    pub fn is_good(&mut self, name: Name) {
        self.copies.remove(&name);
    }

    /// A sub-host that does not answer may be having its data restored.
    pub fn clear(&mut self) {
        self.copies.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: Name = Name {
        offset: 0,
        tag: [1; 16],
    };

    #[test]
    fn a_page_is_lost_only_after_failing_without_a_break_for_the_whole_timeout() {
        let start = Instant::now();
        let verdicts = |failures: &mut Failures, seconds: &[u64]| -> Vec<bool> {
            let at = |&second| failures.is_lost(NAME, start + Duration::from_secs(second));
            seconds.iter().map(at).collect()
        };
        let mut failures = Failures::new(Duration::from_secs(30));
        assert_eq!(
            verdicts(&mut failures, &[0, 1, 29, 30]),
            [false, false, false, true]
        );
        failures.is_good(NAME);
        assert_eq!(verdicts(&mut failures, &[31, 62, 63]), [false, false, true]);
        failures.clear();
        assert_eq!(verdicts(&mut failures, &[64, 65, 66, 200]), [false; 4]);
    }
}
