//! `count-briefly PREFIX` prints the counts that `tests/system` holds, for that installation.

use anyhow::{Context, Result};
use nestedsgx_vm::Installation;
use std::path::PathBuf;

fn main() -> Result<()> {
    let prefix = PathBuf::from(std::env::args_os().nth(1).context("give a prefix")?);
    let installation = Installation {
        directory: prefix.join("lib/nestedsgx"),
        command: prefix.join("bin/nestedsgx"),
    };
    let report = nestedsgx_bench::count_briefly(&installation)?;
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}
