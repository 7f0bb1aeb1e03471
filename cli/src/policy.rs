//! `nestedsgx policy`: make, sign and show an owner's policy.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use nestedsgx_attest::input;
use nestedsgx_attest_tools::{key, output, policy};

use crate::fields;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a P-384 private key, and print its digest as an owner
    Keygen {
        /// The file to create
        key: PathBuf,
    },
    /// Print a key's digest: the HOST_DATA to launch with, and the --owner to verify with
    Owner {
        /// A public or private P-384 key
        key: PathBuf,
    },
    /// Print a policy that allows nothing, to edit and sign
    New,
    /// Sign a policy
    Sign {
        /// The policy, in TOML
        file: PathBuf,
        /// The owner's private key
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// Where to write the signed policy
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
    /// Check a signed policy's signature, and print its owner and rules
    Show {
        /// The signed policy
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Keygen { key } => writeln!(stdout(), "{}", policy::owner(&key::generate(&key)?)?)?,
        Action::Owner { key } => {
            writeln!(stdout(), "{}", policy::owner(&key::load_public(&key)?)?)?
        }
        Action::New => stdout().write_all(policy::TEMPLATE.as_bytes())?,
        Action::Sign { file, key, output } => {
            let name = || file.display().to_string();
            let source = input::read(&file).with_context(name)?;
            let folder = file.parent().unwrap_or(&file);
            let signed =
                policy::sign(&source, folder, &key::load_private(&key)?).with_context(name)?;
            output::write(&output, &signed, &[&file, &key])?;
        }
        Action::Show { file, json } => {
            let name = || file.display().to_string();
            let described = policy::describe(&input::read(&file).with_context(name)?);
            fields::print(&described.with_context(name)?, json)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
