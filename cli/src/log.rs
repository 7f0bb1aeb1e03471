//! Messages on stderr. They may quote a user's or a peer's text, which must not steer a terminal.

use std::io::{Write, stderr};

fn write(text: &str) {
    let is_unsafe = |letter: char| letter.is_control() && letter != '\n';
    let _ = stderr().write_all(text.replace(is_unsafe, "?").as_bytes());
}

/// Why a command failed. It may have several lines.
pub fn error(error: &anyhow::Error) {
    write(&format!("nestedsgx: {error:#}\n"));
}

/// One event in the log of a service. Further lines are indented, so that none passes for an event.
pub fn event(service: &str, text: &str) {
    let text = text.replace('\n', "\n    ");
    write(&format!("nestedsgx {service}: {text}\n"));
}
