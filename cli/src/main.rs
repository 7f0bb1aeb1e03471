//! The `nestedsgx` command: arguments and output, one file for each subcommand.
//!
//! The exit status is 0 for success, 1 for a refusal or an error, and 2 for wrong usage.

mod agent;
mod doctor;
mod fields;
mod hotcalls;
mod list;
mod measure;
mod migrate;
mod policy;
mod run;
mod verify;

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
#[allow(clippy::large_enum_variant, reason = "a process makes one")]
enum Command {
    /// Run a program in a simulated SEV-SNP machine that has SGX
    Run(run::Args),
    /// Check that this host can run the simulator, or that this guest can run enclaves
    Doctor(doctor::Args),
    /// Show the enclaves of this guest, and the use of its EPC
    List(list::Args),
    /// Add HotCalls to the bridges of a program built with Intel's SGX SDK
    Hotcalls(hotcalls::Args),
    /// Verify a quote or an SEV-SNP report
    Verify(Box<verify::Args>),
    /// Compute the measurement of firmware or an enclave, and sign an ID block
    Measure(measure::Args),
    /// Make, sign and show an owner's policy
    Policy(policy::Args),
    /// Take in the processes and enclaves that other machines send
    Agent(agent::Args),
    /// Move a running process and its enclaves to another machine
    Migrate(migrate::Args),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::run(args),
        Command::Verify(args) => verify::run(*args),
        Command::Measure(args) => measure::run(args),
        Command::Policy(args) => policy::run(args),
        Command::Agent(args) => agent::run(args),
        Command::Migrate(args) => migrate::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::List(args) => list::run(args),
        Command::Hotcalls(args) => hotcalls::run(args),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("nestedsgx: {error:#}");
        ExitCode::FAILURE
    })
}
