//! Reads the files that other subcommands wrote.

use std::path::Path;

use anyhow::{Context, Error, Result};
use nestedsgx_attest::input;

/// Reads what `nestedsgx MAKER` wrote, also as hex or base64.
pub fn read_binary(path: &Path, maker: &str) -> Result<Vec<u8>> {
    let read = || -> Result<_> {
        let bytes = input::read(path)?;
        Ok(input::binary(&bytes).map_err(Error::msg)?.into())
    };
    read().with_context(|| {
        let name = path.display();
        format!("cannot read {name} as a file from `nestedsgx {maker}`")
    })
}
