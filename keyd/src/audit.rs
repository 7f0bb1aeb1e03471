//! Reading and verifying a log, for whoever must answer for the service.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use p384::ecdsa::VerifyingKey;
use serde_json::{Value, json};

use crate::chain::{self, Trust};
use crate::{Head, Token};

/// One record whose signature, link and rules hold.
pub struct Entry(crate::record::Record);

impl Entry {
    pub fn to_json(&self) -> Value {
        json!(self.0)
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

/// The end of a log in which nothing wrong was found.
pub struct Summary {
    pub head: Head,
    /// The bytes after the last record: one that is being written, or that a crash cut short.
    pub unfinished_bytes: u64,
}

/// The head that `token` holds. Ask before the log is read, since a running service keeps the log
/// ahead of it.
pub fn head_in(token: &Token) -> Result<Head> {
    token.anchor()?.head.context("the token has no log's head")
}

/// Checks every signature, link and rule, and that the log has the records that `heads` name.
/// Without a head, nothing shows whether records are missing at the end.
pub fn verify(
    log: &Path,
    key: &VerifyingKey,
    heads: &[Head],
    mut visit: impl FnMut(Entry),
) -> Result<Summary> {
    let file = File::open(log).with_context(|| format!("cannot read {}", log.display()))?;
    let trust = Trust {
        key,
        heads,
        covered: 0,
    };
    let chain = chain::read(file, &trust, |record| visit(Entry(record)))?;
    Ok(Summary {
        head: chain.head,
        unfinished_bytes: chain.unfinished,
    })
}
