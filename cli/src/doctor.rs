//! `nestedsgx doctor`

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use nestedsgx_vm::doctor::{self, Role, Status};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Check that `nestedsgx run` can work here [default, unless Linux runs above an SVSM]
    #[arg(long, conflicts_with = "guest")]
    host: bool,
    /// Check that enclaves can run here
    #[arg(long)]
    guest: bool,
    /// Check that `nestedsgx launch` can work here, on SEV-SNP hardware
    #[arg(long, conflicts_with_all = ["host", "guest"])]
    snp_host: bool,
    /// The QEMU that `nestedsgx launch` will be given
    #[arg(long, value_name = "PROGRAM", requires = "snp_host")]
    qemu: Option<String>,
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
    let (role, checks, passed, failed) = match role {
        _ if args.snp_host => (
            "snp-host",
            doctor::snp_host(args.qemu.as_deref().unwrap_or(doctor::QEMU))?,
            "Nothing that `nestedsgx launch` needs is seen to be missing.",
            "`nestedsgx launch` cannot work here.",
        ),
        Role::Host => (
            "host",
            role.check()?,
            "`nestedsgx run` can work here. Its simulator gives enclaves no protection.",
            "`nestedsgx run` cannot work here.",
        ),
        Role::Guest => (
            "guest",
            role.check()?,
            "Enclaves can run here.",
            "Enclaves cannot run here.",
        ),
    };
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
        let verdict = if ok { passed } else { failed };
        writeln!(out, "\n{verdict}")?;
    }
    Ok(if ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
