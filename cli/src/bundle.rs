//! `nestedsgx bundle`: make, show and install the file that a machine of a fleet starts with.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use nestedsgx_launch::bundle::Bundle;
use nestedsgx_launch::owner::Owner;

use crate::fields;
use crate::log::note;

/// Where Linux shows root the file that `nestedsgx launch --bundle` gives to QEMU.
const FROM_HOST: &str = "/sys/firmware/qemu_fw_cfg/by_name/opt/org.nestedsgx/bundle/raw";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a machine's bundle, or renew its certificate, and print the bundle's path
    Make {
        /// The folder from `nestedsgx init`
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// The machine's name
        name: String,
        /// An IP address or DNS name at which the others reach it [default: as before, or NAME]
        #[arg(long, value_name = "HOST")]
        address: Vec<String>,
        /// How long its certificate is valid
        #[arg(long, value_name = "N", default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=10_000))]
        days: u32,
    },
    /// Print a bundle's machine, owner and firmware
    Show {
        /// The bundle
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// In a guest, as root: store a bundle's policy and the agent's certificate
    Install {
        /// The bundle [default: the one that the host gave with `launch --bundle`]
        file: Option<PathBuf>,
        /// Where to store them
        #[arg(long, value_name = "DIR", default_value = "/etc/nestedsgx")]
        into: PathBuf,
        /// Also write over the files of another owner or authority, or a later policy
        #[arg(long)]
        replace: bool,
    },
}

fn from_host() -> Result<PathBuf> {
    let loaded = Command::new("modprobe").arg("qemu_fw_cfg").status();
    ensure!(
        loaded.context("cannot run modprobe")?.success() && Path::new(FROM_HOST).exists(),
        "found no bundle from the host: be root in a guest of `nestedsgx launch --bundle`, or name \
         the file"
    );
    Ok(FROM_HOST.into())
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Make {
            folder,
            name,
            address,
            days,
        } => {
            let path = Owner::open(&folder)?.make_bundle(&name, address, days)?;
            writeln!(stdout(), "{}", path.display())?;
        }
        Action::Show { file, json } => fields::print(&Bundle::read(&file)?.describe()?, json)?,
        Action::Install {
            file,
            into,
            replace,
        } => {
            let bundle = Bundle::read(&file.map_or_else(from_host, Ok)?)?;
            bundle.install(&into, replace)?;
            fields::print(&bundle.describe()?, false)?;
            note("`nestedsgx policy load` puts the policy in force now, and so does the next boot");
        }
    }
    Ok(ExitCode::SUCCESS)
}
