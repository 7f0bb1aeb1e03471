//! Messages on stderr. They may quote a user's or a peer's text, which must not steer a terminal.

use std::io::{Write, stderr};

fn printable(text: &str) -> String {
    let is_unsafe = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    text.replace(is_unsafe, "?")
}

/// It may have several lines.
pub fn note(text: &str) {
    // A closed stderr must not change our status.
    let _ = stderr().write_all(printable(&format!("nestedsgx: {text}\n")).as_bytes());
}

pub fn error(error: &anyhow::Error) {
    note(&format!("{error:#}"));
}

/// Sends our crates' log to stderr, from the level that `NESTEDSGX_LOG` names, or else from `info`.
/// Each event begins with `name`. Further lines are indented, so that none passes for an event.
pub fn start(name: &'static str) {
    let level = std::env::var("NESTEDSGX_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    env_logger::Builder::new()
        .filter_module("nestedsgx", level.unwrap_or(::log::LevelFilter::Info))
        .format(move |out, event| {
            let text = printable(&event.args().to_string());
            writeln!(out, "{name}: {}", text.replace('\n', "\n    "))
        })
        .init();
}
