//! What the source asks of the destination. Each request may be repeated.
//!
//! Agents of different releases work together, so the protocol grows only in these ways:
//!
//! - A new field has `#[serde(default)]`. An earlier agent ignores it, so it can only be advice.
//! - A new request, or a field that must be obeyed, gets a [`feature`]. The source asks for that
//!   with `Link::require` before anything stops, and only if the operator has asked for it.

use std::ops::Range;
use std::path::PathBuf;

use nestedsgx_keyd_protocol::Hex;
use serde::{Deserialize, Serialize};

use crate::journal::Id;
use crate::network::Ties;
use crate::split::Order;

pub const VERSION: u32 = 1;

/// What a destination can do beyond the first release.
pub mod feature {
    /// It obeys `Ties` that keep connections or move addresses.
    pub const KEEP_TCP: &str = "keep-tcp";
    /// It answers `Petition` and `Unlock`.
    pub const KEY_SERVICE: &str = "key-service";
    /// It takes `Spill`, and then pages that rest on sub-hosts.
    pub const SPLIT: &str = "split";

    pub const ALL: &[&str] = &[KEY_SERVICE, KEEP_TCP, SPLIT];
}

/// The first message on each connection.
#[derive(Deserialize, Serialize)]
pub struct Greeting {
    pub version: u32,
    pub migration: Id,
}

/// In the bytes that follow the answer to a greeting, as JSON. The first release sends none there,
/// and ignores them.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Welcome {
    pub features: Vec<String>,
}

impl Welcome {
    pub fn ours() -> Self {
        let features = feature::ALL.iter().map(|&name| name.into()).collect();
        Self { features }
    }
}

/// What must be there on the destination.
#[derive(Default, Deserialize, Serialize)]
pub struct Needs {
    /// Process and thread IDs.
    pub ids: Vec<i32>,
    /// Each with its size.
    pub files: Vec<(PathBuf, u64)>,
    pub pages: u64,
    #[serde(default)]
    pub ties: Ties,
}

/// "Takes" and "gives" speak of the bytes that follow a request and its answer.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Takes a Hello. Gives a Hello, a report and certificates.
    Open,
    /// Takes a report and certificates.
    Verify,
    /// Answers with the monitor's petition for the key service.
    Petition,
    /// The service's grant.
    Unlock(Hex),
    /// Takes a manifest.
    Adopt,
    /// Takes the sealing keys, which only the monitor can open.
    Inherit,
    /// Starts a pager for each enclave, and answers with the number of pages that there is room for.
    Spill(Order),
    /// Takes CRIU's description of the processor.
    Check(Needs),
    /// Takes a batch of pages. Then moves `load` into the EPC.
    Pages {
        enclave: usize,
        load: Option<Range<u64>>,
    },
    /// Takes the monitor's Frozen.
    Prepare,
    /// Takes a group's description, and answers with its missing pages.
    Learn { enclave: usize },
    /// Takes these pieces of CRIU's images: each a name, an offset and a length.
    Images(Vec<(String, u64, usize)>),
    /// Answers whether the processes are restored, and if so gives the token that says it.
    Restore {
        close_tcp: bool,
        #[serde(default)]
        ties: Ties,
    },
    /// Takes the source's token, and answers with [`Started`].
    Start,
    /// Waits a moment for a demand, and answers with those of each enclave.
    Demands { again: bool },
    /// Ends a migration whose pages have all arrived.
    Finish,
    /// Ends a migration that the source will never commit.
    Cancel,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Started {
    pub pid: i32,
    pub restore_ms: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    /// Whether `new` says all that `old` does, in the same place.
    fn extends(new: &Value, old: &Value) -> bool {
        match old.as_object() {
            Some(fields) => fields.iter().all(|(name, old)| extends(&new[name], old)),
            None => new == old,
        }
    }

    #[test]
    fn the_requests_of_the_first_release_are_read_and_written() {
        for line in include_str!("../tests/requests-v1.jsonl").lines() {
            let request: Request = serde_json::from_str(line).unwrap();
            let ours = serde_json::to_value(request).unwrap();
            assert!(extends(&ours, &line.parse().unwrap()), "{line}: {ours}");
        }
    }
}
