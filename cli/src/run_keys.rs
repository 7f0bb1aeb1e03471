//! The options of `nestedsgx run` that the machine's keys depend on.

use std::path::PathBuf;

use anyhow::Result;
use nestedsgx_attest::input;
use nestedsgx_vm::{Machine, Trust};

use crate::input::read_binary;
use crate::log::note;

const KEYS: &str = "Keys (see docs/sealing.md)";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Keep the simulated chip's identity here, so that sealed data outlives the VM
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Launch for the owner of this signed policy, and put it in force
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    policy: Option<PathBuf>,
    /// Launch with this signed ID block, so that sealed data outlives a firmware upgrade
    #[arg(long, value_name = "FILE", help_heading = KEYS)]
    id_block: Option<PathBuf>,
    /// From now on, seal to the present TCB and firmware version
    #[arg(long, requires = "state", help_heading = KEYS)]
    advance_cpusvn: bool,
    /// Seal to this version, for this run only
    #[arg(long, value_name = "HEX", value_parser = input::hex_array::<16>, conflicts_with = "advance_cpusvn", help_heading = KEYS)]
    cpusvn: Option<[u8; 16]>,
}

fn binary_file(path: Option<PathBuf>, maker: &str) -> Result<Option<Vec<u8>>> {
    path.map(|path| read_binary(&path, maker)).transpose()
}

impl Args {
    pub fn apply(self, machine: &mut Machine) -> Result<()> {
        let trust = Trust {
            state: self.state,
            policy: binary_file(self.policy, "policy sign")?,
            id_block: binary_file(self.id_block, "measure --id-block")?,
            cpusvn: self.cpusvn,
            advance_cpusvn: self.advance_cpusvn,
        };
        trust.apply(machine, note)
    }
}
