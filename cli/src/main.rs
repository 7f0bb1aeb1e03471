//! The `nestedsgx` command: arguments and output, one file for each subcommand.
//!
//! The exit status is 0 for success, 1 for a refusal or an error, and 2 for wrong usage.

mod run;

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
enum Command {
    /// Run a program in a simulated SEV-SNP machine that has SGX
    Run(run::Args),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::run(args),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("nestedsgx: {error:#}");
        ExitCode::FAILURE
    })
}
