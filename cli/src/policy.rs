//! `nestedsgx policy`: make, sign, show and load an owner's policy.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nestedsgx_attest::input;
use nestedsgx_attest_core::policy::Policy;
use nestedsgx_attest_tools::{key, output, policy};
use nestedsgx_quoting::Device;
use nestedsgx_vm::doctor::POLICY_FILE;

use crate::fields;
use crate::input::read_binary;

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
    /// In a guest, as root: put a signed policy in force until the VM stops, and then the fleet record
    Load {
        /// The signed policy
        #[arg(default_value = POLICY_FILE)]
        file: PathBuf,
        #[command(flatten)]
        state: crate::fleet::State,
    },
}

/// Puts the signed policy in `file` in force, and gives its number.
pub fn load(file: &Path) -> Result<u64> {
    let bytes = read_binary(file, "policy sign")?;
    let load = || {
        let policy =
            Policy::of_any_owner(&bytes).context("it is not from `nestedsgx policy sign`")?;
        Device::open()?.load_policy(&bytes)?;
        anyhow::Ok(policy.number())
    };
    load().with_context(|| format!("cannot load {}", file.display()))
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
        Action::Load { file, state } => {
            writeln!(stdout(), "policy {} is in force", load(&file)?)?;
            state.open()?.load()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
