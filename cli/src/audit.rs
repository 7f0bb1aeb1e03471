//! `nestedsgx audit`: read and verify a key service's log.

use std::io::{BufWriter, Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ArgGroup;
use nestedsgx_attest_tools::key;
use nestedsgx_keyd::Head;
use nestedsgx_keyd::audit::{self, Entry, Sound};
use serde_json::json;

use crate::keyd::{LOG, open_token};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("trust").required(true).multiple(true))]
pub struct Args {
    /// The log, or a copy of it
    #[arg(default_value = LOG)]
    log: PathBuf,
    /// The service's public key, to verify without the token
    #[arg(long, value_name = "FILE", group = "trust")]
    key: Option<PathBuf>,
    /// A head that an earlier audit printed. The log must still have that record (repeatable)
    #[arg(long, value_name = "NUMBER:HASH")]
    head: Vec<Head>,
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

fn verify(args: &Args, visit: impl FnMut(Entry)) -> Result<Sound> {
    let named = args.key.as_deref().map(key::load_public).transpose()?;
    let mut heads = args.head.clone();
    let mut held = None;
    if let Some((module, label)) = args.module.as_ref().zip(args.token.as_ref()) {
        let token = open_token(module, label, args.pin_file.as_deref())?;
        heads.push(audit::head_in(&token)?);
        held = Some(*token.public_key());
    }
    match (named.or(held), held) {
        (Some(key), held) if held.is_none_or(|held| held == key) => {
            audit::verify(&args.log, &key, &heads, visit)
        }
        _ => bail!("the token has another key than --key"),
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mut out, mut records) = (BufWriter::new(stdout()), Vec::new());
    let verdict = verify(&args, |entry| match args.json {
        true => records.push(entry.to_json()),
        // The last line's write reports a failure.
        false => drop(writeln!(out, "{entry}")),
    });
    let end_checked = verdict.is_ok() && args.module.is_some();
    match &verdict {
        _ if args.json => {
            let result = json!({
                "version": 1,
                "verified": verdict.is_ok(),
                "end_checked": end_checked,
                "error": verdict.as_ref().err().map(|error| format!("{error:#}")),
                "head": verdict.as_ref().ok().map(|sound| &sound.head),
                "unfinished_bytes": verdict.as_ref().ok().map(|sound| sound.unfinished_bytes),
                "records": records,
            });
            writeln!(out, "{result:#}")?;
        }
        Ok(sound) => {
            writeln!(out, "\nVERIFIED. The head is {}", sound.head)?;
            if let count @ 1.. = sound.unfinished_bytes {
                writeln!(out, "The last {count} bytes are no whole record.")?;
            }
            if !end_checked {
                let after = if args.head.is_empty() {
                    ""
                } else {
                    " after --head"
                };
                writeln!(
                    out,
                    "The end was NOT checked: records{after} may have been cut off. --module checks it."
                )?;
            }
        }
        Err(error) => writeln!(out, "\nNOT VERIFIED: {error:#}")?,
    }
    out.flush()?;
    Ok(ExitCode::from(u8::from(verdict.is_err())))
}
