//! The result of a command, on the host or in a guest.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt;

/// How a process ended, if it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Exited(i32),
    Signalled(i32),
    /// The rig killed it at its time-out.
    TimedOut,
    Running,
}

/// A command's status and what it printed.
#[must_use = "check the status, for example with `ok`"]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    pub status: Status,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.status == Status::Exited(0)
    }

    /// Requires status 0, and gives stdout without the white space at its end.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert!(self.succeeded(), "wanted status 0, got {self}");
        self.stdout.trim_end().into()
    }

    /// Requires status 0, and reads stdout as JSON.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self) -> T {
        match serde_json::from_str(&self.ok()) {
            Ok(value) => value,
            Err(error) => panic!("wanted JSON ({error}), got {self}"),
        }
    }

    /// Requires this exit status, and `cause` somewhere in stderr.
    #[track_caller]
    pub fn fails(&self, status: i32, cause: &str) {
        assert!(
            self.status == Status::Exited(status) && self.stderr.contains(cause),
            "wanted status {status} and {cause:?}, got {self}"
        );
    }

    /// Whether stdout or stderr contains `text`.
    pub fn says(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.status)?;
        for (mark, text) in [("out", &self.stdout), ("err", &self.stderr)] {
            for line in text.lines() {
                write!(f, "\n  {mark}| {line}")?;
            }
        }
        Ok(())
    }
}
