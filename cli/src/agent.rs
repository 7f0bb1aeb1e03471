//! `nestedsgx agent`: take in the processes and enclaves that other machines send.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use nestedsgx_agent::destination::{Agent, Options};
use nestedsgx_migrate_core::Machine;
use nestedsgx_net::Credentials;
use nestedsgx_vm::Installation;

#[derive(clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct Tls {
    /// This machine's certificate, and any intermediate ones
    #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/agent.crt")]
    cert: PathBuf,
    /// Its private key
    #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/agent.key")]
    key: PathBuf,
    /// The authority of the other machines' certificates. Each of them can run code here as root
    #[arg(long, value_name = "FILE", default_value = "/etc/nestedsgx/ca.crt")]
    ca: PathBuf,
}

impl From<Tls> for Credentials {
    fn from(tls: Tls) -> Self {
        Self {
            certificate: tls.cert,
            key: tls.key,
            authority: tls.ca,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7447")]
    listen: SocketAddr,
    #[command(flatten)]
    state: crate::fleet::State,
    /// Serve Prometheus metrics there, at /metrics, without TLS and to anyone
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<SocketAddr>,
    /// This chip's certificates, if its host attaches none: a file or a folder, in PEM or DER
    /// [default: /etc/nestedsgx/certs, if it exists]
    #[arg(long, value_name = "PATH")]
    certs: Option<PathBuf>,
    #[command(flatten)]
    tls: Tls,
}

/// Returns this machine, with the installed plugin for CRIU.
pub fn machine() -> Result<Machine> {
    Ok(Machine::local(&Installation::locate()?.directory))
}

pub fn run(args: Args) -> Result<ExitCode> {
    crate::log::start("nestedsgx agent");
    let options = Options {
        certificates: args.certs,
        metrics: args.metrics,
        state: args.state.state,
    };
    let agent = Agent::new(machine()?, &args.tls.into(), options)?;
    match agent.serve(args.listen)? {}
}
