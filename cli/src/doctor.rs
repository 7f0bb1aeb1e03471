//! `nestedsgx doctor`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use nestedsgx_vm::doctor::{Role, Status};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Check that `nestedsgx run` can work here [default, unless Linux runs above an SVSM]
    #[arg(long, conflicts_with = "guest")]
    host: bool,
    /// Check that enclaves can run here
    #[arg(long)]
    guest: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let role = match (args.host, args.guest) {
        (true, _) => Role::Host,
        (_, true) => Role::Guest,
        _ => Role::detect(),
    };
    let checks = role.check()?;
    let ok = checks.iter().all(|check| check.status != Status::Failed);
    let mut out = stdout().lock();
    if args.json {
        writeln!(
            out,
            "{:#}",
            json!({ "version": 1, "role": role, "ok": ok, "checks": checks })
        )?;
    } else {
        for check in &checks {
            let status = match check.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            writeln!(out, "{status:8}{:18}{}", check.name, check.detail)?;
            if let Some(cure) = &check.cure {
                writeln!(out, "{:26}cure: {cure}", "")?;
            }
        }
        let verdict = match (role, ok) {
            (Role::Host, true) => {
                "`nestedsgx run` can work here. Its simulator gives enclaves no protection."
            }
            (Role::Host, false) => "`nestedsgx run` cannot work here.",
            (Role::Guest, true) => "Enclaves can run here.",
            (Role::Guest, false) => "Enclaves cannot run here.",
        };
        writeln!(out, "\n{verdict}")?;
    }
    Ok(if ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
