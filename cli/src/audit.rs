//! `nestedsgx audit`: read and verify a key service's log.

use std::io::{BufWriter, Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::ArgGroup;
use nestedsgx_attest_tools::key;
use nestedsgx_keyd::Head;
use nestedsgx_keyd::audit::{self, Entry, Summary};
use serde_json::json;

use crate::keyd::{LOG, open_token};

const END_UNCHECKED: &str = "the end was NOT checked, so records may have been cut off: \
    give --module, or --end with the token's latest head";

#[derive(clap::Args)]
#[command(group = ArgGroup::new("trust").required(true).multiple(true))]
pub struct Args {
    /// The log, or a copy of it
    #[arg(default_value = LOG)]
    log: PathBuf,
    /// The service's public key, to check the records without the token
    #[arg(long, value_name = "FILE", group = "trust")]
    key: Option<PathBuf>,
    /// A head that an earlier audit printed. The log must still have that record (repeatable)
    #[arg(long, value_name = "NUMBER:HASH")]
    head: Vec<Head>,
    /// The token's latest head, from someone whom you trust. The log must end with that record
    #[arg(long, value_name = "NUMBER:HASH")]
    end: Option<Head>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// The token's PKCS#11 library. The key and the latest head then come from the token
    #[arg(
        long,
        value_name = "FILE",
        group = "trust",
        requires = "token",
        help_heading = "Token"
    )]
    module: Option<PathBuf>,
    /// The token's label
    #[arg(
        long,
        value_name = "LABEL",
        requires = "module",
        help_heading = "Token"
    )]
    token: Option<String>,
    /// A file with the token's user PIN (- for standard input) [default: ask]
    #[arg(long, value_name = "FILE", requires = "module", help_heading = "Token")]
    pin_file: Option<PathBuf>,
}

fn verify(args: &Args, visit: impl FnMut(Entry)) -> Result<Summary> {
    let named = args.key.as_deref().map(key::load_public).transpose()?;
    let mut heads = args.head.clone();
    heads.extend(args.end.clone());
    let mut held = None;
    if let Some((module, label)) = args.module.as_ref().zip(args.token.as_ref()) {
        let token = open_token(module, label, args.pin_file.as_deref())?;
        heads.push(audit::head_in(&token)?);
        held = Some(*token.public_key());
    }
    let summary = match (named.or(held), held) {
        (Some(key), held) if held.is_none_or(|held| held == key) => {
            audit::verify(&args.log, &key, &heads, visit)?
        }
        _ => bail!("the token has another key than --key"),
    };
    ensure!(
        args.end.as_ref().is_none_or(|end| *end == summary.head),
        "the log goes on after --end, so that is not the latest head"
    );
    Ok(summary)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mut out, mut records) = (BufWriter::new(stdout()), Vec::new());
    let verdict = verify(&args, |entry| match args.json {
        true => records.push(entry.to_json()),
        // The last line's write reports a failure.
        false => drop(writeln!(out, "{entry}")),
    });
    let summary = verdict.as_ref().ok();
    let end_checked = summary.is_some() && (args.module.is_some() || args.end.is_some());
    let error = match &verdict {
        Ok(_) => (!end_checked).then(|| END_UNCHECKED.to_owned()),
        Err(error) => Some(format!("{error:#}")),
    };
    if args.json {
        let result = json!({
            "version": 1,
            "verified": error.is_none(),
            "intact": summary.is_some(),
            "end_checked": end_checked,
            "error": error,
            "head": summary.map(|summary| &summary.head),
            "unfinished_bytes": summary.map(|summary| summary.unfinished_bytes),
            "records": records,
        });
        writeln!(out, "{result:#}")?;
    } else {
        match (&verdict, &error) {
            (Ok(summary), None) => writeln!(out, "\nVERIFIED. The head is {}", summary.head)?,
            (Ok(summary), Some(error)) => writeln!(
                out,
                "\nINCONCLUSIVE: {error}.\nThese records are intact. The head is {}",
                summary.head
            )?,
            (Err(error), _) => writeln!(out, "\nNOT VERIFIED: {error:#}")?,
        }
        if let Some(count @ 1..) = summary.map(|summary| summary.unfinished_bytes) {
            writeln!(out, "The last {count} bytes are no whole record.")?;
        }
    }
    out.flush()?;
    Ok(ExitCode::from(u8::from(error.is_some())))
}
