//! Messages on stderr. They may quote a user's or a peer's text, which must not steer a terminal.

use std::io::{Write, stderr};

fn write(text: &str) {
    let is_unsafe = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    // A closed stderr must not change our status.
    let _ = stderr().write_all(text.replace(is_unsafe, "?").as_bytes());
}

/// It may have several lines.
pub fn note(text: &str) {
    write(&format!("nestedsgx: {text}\n"));
}

pub fn error(error: &anyhow::Error) {
    note(&format!("{error:#}"));
}

/// One event in the log of a service. Further lines are indented, so that none passes for an event.
pub fn event(service: &str, text: &str) {
    let text = text.replace('\n', "\n    ");
    write(&format!("nestedsgx {service}: {text}\n"));
}
