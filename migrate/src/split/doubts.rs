//! When a page counts as lost for good.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::store::Name;

/// A page that nobody has asked for in this long is given a fresh start.
const MEMORY: Duration = Duration::from_secs(60);
/// However short the patience, one bad answer ends nothing.
const LEAST_FAILURES: u32 = 3;

struct Doubt {
    first: Instant,
    last: Instant,
    failures: u32,
}

/// The copies for which a sub-host that answers has given nothing good.
pub struct Doubts {
    patience: Duration,
    copies: HashMap<Name, Doubt>,
}

impl Doubts {
    pub fn new(patience: Duration) -> Self {
        let copies = HashMap::new();
        Self { patience, copies }
    }

    /// Notes a bad answer, and says whether to give up.
    pub fn is_lost(&mut self, name: Name, now: Instant) -> bool {
        self.copies.retain(|_, doubt| now - doubt.last < MEMORY);
        let doubt = self.copies.entry(name).or_insert(Doubt {
            first: now,
            last: now,
            failures: 0,
        });
        doubt.last = now;
        doubt.failures += 1;
        doubt.failures >= LEAST_FAILURES && now - doubt.first >= self.patience
    }

    pub fn is_good(&mut self, name: Name) {
        self.copies.remove(&name);
    }

    /// A sub-host that does not answer may be having its data restored.
    pub fn start_afresh(&mut self) {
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
    fn a_page_is_lost_only_after_failing_without_a_break_for_the_whole_patience() {
        let start = Instant::now();
        let verdicts = |doubts: &mut Doubts, seconds: &[u64]| -> Vec<bool> {
            let at = |&second| doubts.is_lost(NAME, start + Duration::from_secs(second));
            seconds.iter().map(at).collect()
        };
        let mut doubts = Doubts::new(Duration::from_secs(30));
        assert_eq!(
            verdicts(&mut doubts, &[0, 1, 29, 30]),
            [false, false, false, true]
        );
        doubts.is_good(NAME);
        assert_eq!(verdicts(&mut doubts, &[31, 62, 63]), [false, false, true]);
        doubts.start_afresh();
        assert_eq!(verdicts(&mut doubts, &[64, 65, 66, 200]), [false; 4]);
    }
}
