//! `nestedsgx keyd`: set up and run a key service, and give it orders.

use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use nestedsgx_attest::input::{self, hex_array};
use nestedsgx_attest_tools::{key, output, policy};
use nestedsgx_keyd::officer::Officer;
use nestedsgx_keyd::protocol::{Client, Hex, Request, Status};
use nestedsgx_keyd::{Module, Pin, Service, Setup, Token, enrolment};
use nestedsgx_migrate_core::key_service;
use nestedsgx_net::Credentials;
use serde_json::json;

use crate::fields;

pub const LOG: &str = "/var/lib/nestedsgx-keyd/audit.log";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Token")]
struct Hsm {
    /// The token's PKCS#11 library
    #[arg(long, value_name = "FILE")]
    module: PathBuf,
    /// The token's label
    #[arg(long, value_name = "LABEL")]
    token: String,
    /// A file with the token's user PIN (- for standard input) [default: ask]
    #[arg(long, value_name = "FILE")]
    pin_file: Option<PathBuf>,
    /// The audit log, which is all the service's state beside the token
    #[arg(long, value_name = "FILE", default_value = LOG)]
    log: PathBuf,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Service")]
struct Remote {
    /// The key service. Its certificate must name HOST
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7448")]
    key_service: String,
    /// Your TLS certificate
    #[arg(long, value_name = "FILE", default_value = "officer.crt")]
    cert: PathBuf,
    /// Its private key
    #[arg(long, value_name = "FILE", default_value = "officer.pem")]
    key: PathBuf,
    /// The authority of the service's certificate
    #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/ca.crt")]
    ca: PathBuf,
}

#[derive(clap::Args)]
struct OfficerArgs {
    /// The officer's private key, which signs the order [default: that of --key]
    #[arg(long, value_name = "FILE")]
    officer: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct Chip {
    /// This chip's certificates, as for `nestedsgx migrate`
    #[arg(long, value_name = "PATH")]
    pub certs: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make the service's keys in a token, and begin its log
    Init {
        /// The public key of the owner, whose policies the service takes
        #[arg(long, value_name = "FILE")]
        owner: PathBuf,
        /// The public key of the officer, who enrols machines and releases backups
        #[arg(long, value_name = "FILE")]
        officer: PathBuf,
        /// Where to write the service's public key, for the policy to name
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
        /// First prepare a blank token, with the SO PIN in this file
        #[arg(long, value_name = "FILE")]
        so_pin_file: Option<PathBuf>,
        /// Begin a new log for a token whose log is lost. The new one says so
        #[arg(long)]
        after_loss: bool,
        #[command(flatten)]
        hsm: Hsm,
    },
    /// Run the service
    Serve {
        /// Where to listen
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7448")]
        listen: SocketAddr,
        /// The service's TLS certificate
        #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/keyd.crt")]
        cert: PathBuf,
        /// Its private key
        #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/keyd.key")]
        key: PathBuf,
        /// The authorities of the machines' and the officer's certificates
        #[arg(
            long,
            value_name = "FILE",
            default_value = "/etc/nestedsgx/keyd-clients.crt"
        )]
        ca: PathBuf,
        #[command(flatten)]
        hsm: Hsm,
    },
    /// Give the service the owner's policy, or a newer one
    Policy {
        /// The signed policy
        file: PathBuf,
        #[command(flatten)]
        remote: Remote,
    },
    /// Show the policy's number, the enrolled machines and the unused releases
    Status {
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        remote: Remote,
    },
    /// In a guest: print this machine's enrolment, for the officer
    Enrolment {
        #[command(flatten)]
        chip: Chip,
    },
    /// As the officer: let a machine have shares
    Enrol {
        /// What the log will call it
        name: String,
        /// What `nestedsgx keyd enrolment` printed there
        file: PathBuf,
        #[command(flatten)]
        signer: OfficerArgs,
    },
    /// As the officer: give a machine no more shares
    Revoke {
        name: String,
        #[command(flatten)]
        signer: OfficerArgs,
    },
    /// As the officer: allow one restore of a backup, or one recovery of an escrow
    Release {
        /// As `nestedsgx backup` or `nestedsgx restore --show` prints it
        #[arg(value_name = "KEY", value_parser = hex_array::<48>)]
        id: [u8; 48],
        /// The enrolled machine that may use it
        #[arg(long, value_name = "NAME", required_unless_present = "withdraw")]
        to: Option<String>,
        /// For this long
        #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
        minutes: u32,
        /// Take back a release that is still unused
        #[arg(long, conflicts_with_all = ["to", "minutes"])]
        withdraw: bool,
        #[command(flatten)]
        signer: OfficerArgs,
    },
    /// As the officer: hand the office to another key
    Appoint {
        /// The new officer's public key
        file: PathBuf,
        #[command(flatten)]
        signer: OfficerArgs,
    },
}

pub fn open_token(module: &Path, label: &str, pin_file: Option<&Path>) -> Result<Token> {
    Token::open(
        Module::load(module)?,
        label,
        Pin::read(pin_file, "--pin-file")?,
    )
}

impl Remote {
    fn client(self) -> Result<Client> {
        let credentials = Credentials {
            certificate: self.cert,
            key: self.key,
            authority: self.ca,
        };
        Client::new(&self.key_service, &credentials)
    }
}

impl OfficerArgs {
    fn officer(self) -> Result<Officer> {
        let key = key::load_private(self.officer.as_ref().unwrap_or(&self.remote.key))?;
        Ok(Officer::new(self.remote.client()?, key))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    input::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn show(status: &Status, as_json: bool) -> Result<()> {
    let machine = |(name, machine)| json!({ "name": name, "machine": machine });
    let mut result = json!({
        "policy": status.policy,
        "machines": status.machines.iter().map(machine).collect::<Vec<_>>(),
        "releases": status.releases,
    });
    if as_json {
        result["version"] = 1.into();
    }
    Ok(fields::print(&result, as_json)?)
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Init {
            owner,
            officer,
            output,
            so_pin_file,
            after_loss,
            hsm,
        } => {
            let (owner_key, officer_key) = (key::load_public(&owner)?, key::load_public(&officer)?);
            let module = Module::load(&hsm.module)?;
            let pin = Pin::read(hsm.pin_file.as_deref(), "--pin-file")?;
            if let Some(file) = &so_pin_file {
                module.prepare_token(&hsm.token, &Pin::read(Some(file), "--so-pin-file")?, &pin)?;
            }
            let token = Token::open_or_make(module, &hsm.token, pin)?;
            let mut inputs = vec![&*owner, &officer, &hsm.log];
            inputs.extend(
                [&so_pin_file, &hsm.pin_file]
                    .into_iter()
                    .flatten()
                    .map(PathBuf::as_path),
            );
            output::write(&output, key::pem(token.public_key())?.as_bytes(), &inputs)?;
            Setup::new(owner_key, officer_key, after_loss).begin_log(&hsm.log, &token)?;
            writeln!(stdout(), "{}", policy::owner(token.public_key())?)?;
        }
        Action::Serve {
            listen,
            cert,
            key,
            ca,
            hsm,
        } => {
            let credentials = Credentials {
                certificate: cert,
                key,
                authority: ca,
            };
            let config = credentials.server()?;
            let token = open_token(&hsm.module, &hsm.token, hsm.pin_file.as_deref())?;
            crate::log::start("nestedsgx keyd");
            match nestedsgx_keyd::serve(Service::start(&hsm.log, token)?, config, listen)? {}
        }
        Action::Policy { file, remote } => {
            let signed = read(&file)?;
            policy::describe(&signed).with_context(|| file.display().to_string())?;
            remote.client()?.ask::<()>(&Request::Policy(Hex(signed)))?;
        }
        Action::Status { json, remote } => show(&remote.client()?.ask(&Request::Status)?, json)?,
        Action::Enrolment { chip } => {
            let evidence = key_service::enrolment(chip.certs.as_deref())?;
            writeln!(stdout(), "{}", enrolment::write(evidence)?)?;
        }
        Action::Enrol { name, file, signer } => {
            let evidence =
                enrolment::read(&read(&file)?).with_context(|| file.display().to_string())?;
            writeln!(stdout(), "{}", signer.officer()?.enrol(&name, evidence)?)?;
        }
        Action::Revoke { name, signer } => signer.officer()?.revoke(&name)?,
        Action::Release {
            id,
            to: None,
            signer,
            ..
        } => signer.officer()?.withdraw(&id)?,
        Action::Release {
            id,
            to: Some(to),
            minutes,
            signer,
            ..
        } => {
            let span = Duration::from_secs(u64::from(minutes) * 60);
            signer.officer()?.release(&id, &to, span)?;
        }
        Action::Appoint { file, signer } => signer.officer()?.appoint(&key::load_public(&file)?)?,
    }
    Ok(ExitCode::SUCCESS)
}
