//! `nestedsgx completions` and `nestedsgx manual`, both made from the command's own arguments.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read them
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    /// The folder to write them in
    folder: PathBuf,
}

pub fn completions(args: Completions, mut command: Command) -> Result<ExitCode> {
    // The generator panics if a write fails, as it does on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "nestedsgx", &mut script);
    stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(Pages { folder }: Pages, command: Command) -> Result<ExitCode> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(command, &folder))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
