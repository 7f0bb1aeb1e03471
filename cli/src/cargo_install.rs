//! The files that `build.rs` gave a command from `cargo install --git`.

use anyhow::{Context, Result};
use nestedsgx_vm::Installation;

static ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bundle.tar.gz"));

fn try_unpack() -> Result<()> {
    let directory = Installation::locate()?.directory;
    crate::unpack::unpack(ARCHIVE, env!("NESTEDSGX_BUNDLE_ID"), &directory)
        .with_context(|| format!("cannot unpack into {}", directory.display()))
}

/// A failure only warns, because `verify` and others need none of the files.
pub fn unpack() {
    if ARCHIVE.is_empty() {
        return;
    }
    if let Err(error) = try_unpack() {
        crate::log::error(&error);
    }
}
