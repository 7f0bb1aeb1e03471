//! The `nestedsgx` command: arguments and output, one file for each subcommand.
//!
//! The exit status is 0 for success, 1 for a refusal or an error, and 2 for wrong usage.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// SGX enclaves in AMD SEV-SNP virtual machines
#[derive(Parser)]
#[command(name = "nestedsgx", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {}
}

fn main() -> ExitCode {
    Cli::try_parse()
        .map_or_else(|usage| usage.exit(), |cli| dispatch(cli.command))
        .unwrap_or_else(|error| {
            eprintln!("nestedsgx: {error:#}");
            ExitCode::FAILURE
        })
}
