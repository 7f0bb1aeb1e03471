//! What a case ran and got, which the runner shows if the case fails.

use std::cell::RefCell;

thread_local! {
    static TRANSCRIPT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Adds a line to the running case's transcript. Outside a case it does nothing.
pub fn note(line: impl AsRef<str>) {
    TRANSCRIPT.with_borrow_mut(|transcript| {
        if let Some(text) = transcript {
            text.push_str(line.as_ref().trim_end());
            text.push('\n');
        }
    });
}

/// Prints a line for the user. In a case it goes to the transcript instead.
pub fn say(line: impl AsRef<str>) {
    match is_kept() {
        true => note(line),
        false => println!("{}", line.as_ref()),
    }
}

pub(crate) fn is_kept() -> bool {
    TRANSCRIPT.with_borrow(Option::is_some)
}

/// Runs `work`, and also gives what it noted on this thread.
pub(crate) fn record<T>(work: impl FnOnce() -> T) -> (T, String) {
    TRANSCRIPT.set(Some(String::new()));
    (work(), TRANSCRIPT.take().unwrap_or_default())
}

/// Runs `work`, and keeps what it notes out of the running case's transcript.
pub(crate) fn unrecorded<T>(work: impl FnOnce() -> T) -> T {
    let transcript = TRANSCRIPT.take();
    let result = work();
    TRANSCRIPT.set(transcript);
    result
}
