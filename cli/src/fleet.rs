//! `nestedsgx fleet`: show, load, join and rotate the fleet of this guest.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use nestedsgx_agent::join::{self, Member};
use nestedsgx_attest::input::hex_array;
use nestedsgx_fleet::{Join, Monitor, STATE_DIR, Status, Store};
use nestedsgx_quoting::Device;
use nestedsgx_vm::doctor::POLICY_FILE;
use serde_json::{Value, json};

use crate::{agent::Tls, fields, keyd::Chip, log::note};

#[derive(clap::Args)]
pub struct State {
    /// The folder of this machine's fleet record
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    pub state: PathBuf,
}

impl State {
    pub fn open(&self) -> Result<Store> {
        Store::open(&self.state)
    }
}

#[derive(clap::Args)]
pub struct Consent {
    /// Take another fleet's keys although this machine has sealed data. Data that stores its CPUSVN
    /// still opens. The keys of enclaves that store none, such as Gramine's, change
    #[arg(long)]
    allow_key_change: bool,
}

impl Consent {
    pub fn join(&self) -> Join {
        if self.allow_key_change {
            Join::ChangingKeys
        } else {
            Join::IfUnused
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// [default: show]
    #[command(subcommand)]
    action: Option<Action>,
    /// Print the fleet as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the fleet's ID and its sealing roots
    Show,
    /// At boot: put /etc/nestedsgx/policy in force if none is, and then the fleet record. A machine that
    /// has never had one founds a fleet
    Load(State),
    /// Join the fleet of a member, or fetch the roots that it has and this machine lacks
    Join {
        /// The member's agent. Its certificate must name HOST
        #[arg(value_name = "HOST:PORT")]
        member: String,
        /// The key service that the policy names. Its certificate must name HOST
        #[arg(long, value_name = "HOST:PORT")]
        key_service: Option<String>,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        state: State,
        #[command(flatten)]
        chip: Chip,
        #[command(flatten)]
        tls: Tls,
    },
    /// Seal from now on under a new root, of today's TCB, firmware and policy. Data that stores its CPUSVN
    /// still opens. The keys of enclaves that store none, such as Gramine's, change
    Rotate {
        /// Take the root's versions from this CPUSVN, for a fleet whose members do not all reach this
        /// machine's
        #[arg(long, value_name = "HEX", value_parser = hex_array::<16>)]
        cpusvn: Option<[u8; 16]>,
        #[command(flatten)]
        state: State,
    },
    /// At shutdown: note whether this boot has given out a key
    #[command(hide = true)]
    Close(State),
}

fn describe(status: &Status) -> Result<Value> {
    let current = status.current()?;
    let roots = status.roots.iter().map(|root| {
        json!({
            "cpusvn": hex::encode(root.cpusvn),
            "floor": root.floor,
            "mit_vector": root.mitigations,
            "fleet": hex::encode(root.fleet),
        })
    });
    Ok(json!({
        "fleet": hex::encode(current.fleet),
        "cpusvn": hex::encode(current.cpusvn),
        "floor": current.floor,
        "platform": hex::encode(status.info.latest),
        "policy": status.info.policy_number,
        "roots": roots.collect::<Vec<_>>(),
        "inherited_keys": status.info.inherited_keys,
    }))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let device = Device::open()?;
    match args.action.unwrap_or(Action::Show) {
        Action::Show => {}
        Action::Load(state) => {
            if device.policy()?.is_none() && Path::new(POLICY_FILE).try_exists()? {
                crate::policy::load(POLICY_FILE.as_ref())?;
            }
            state.open()?.load()?;
        }
        Action::Join {
            member,
            key_service,
            consent,
            state,
            chip,
            tls,
        } => {
            let member = Member {
                address: &member,
                credentials: &tls.into(),
                certificates: chip.certs.as_deref(),
                key_service: key_service.as_deref(),
            };
            if !join::join(
                &crate::agent::machine()?,
                &member,
                &state.open()?,
                consent.join(),
                &note,
            )? {
                note("this machine has all of that member's roots already");
            }
        }
        Action::Rotate { cpusvn, state } => {
            state.open()?.rotate(cpusvn)?;
            note(
                "the other members fetch the new root with `nestedsgx fleet join`; an escrow needs making again",
            );
        }
        Action::Close(state) => return state.open()?.close().map(|()| ExitCode::SUCCESS),
    }
    let mut result = describe(&device.status()?)?;
    if args.json {
        result["version"] = 1.into();
    }
    fields::print(&result, args.json)?;
    Ok(ExitCode::SUCCESS)
}
