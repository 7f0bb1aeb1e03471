//! The switches, as a module of the copy's `nestedsgx_abi`. `MUTANT` is the number of the check to
//! remove. Without it, each thread prints the checks whose removal it would have noticed.

extern crate std;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::Write;
use std::sync::LazyLock;

pub fn off(check: usize) -> bool {
    static CHOSEN: LazyLock<Option<usize>> =
        LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    std::thread_local!(static SEEN: RefCell<BTreeSet<usize>> = RefCell::default());
    if CHOSEN.is_none() && SEEN.try_with(|seen| seen.borrow_mut().insert(check)) == Ok(true) {
        // Past the test harness, which would hold `println!` back.
        let _ = writeln!(std::io::stdout(), "\nreached {check}");
    }
    *CHOSEN == Some(check)
}

pub fn pass(check: usize, holds: bool) -> bool {
    holds || off(check)
}

pub fn spare(check: usize, refuses: bool) -> bool {
    refuses && !off(check)
}

pub fn none<T>(check: usize, fault: Option<T>) -> Option<T> {
    fault.filter(|_| !off(check))
}

pub fn ok<T, E>(check: usize, result: Result<T, E>) -> Result<(), E> {
    (result.map(drop)).or_else(|error| if off(check) { Ok(()) } else { Err(error) })
}
