//! `nestedsgx bench`

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nestedsgx_attest::input;
use nestedsgx_bench::{GROUPS, Report};
use nestedsgx_vm::Installation;

use crate::log;

#[derive(clap::Args)]
pub struct Args {
    /// Measure only these groups
    #[arg(long, value_name = "GROUP", value_delimiter = ',', value_parser = GROUPS, default_values = GROUPS, hide_default_value = true)]
    only: Vec<String>,
    /// Measure nothing, and print the figures of these JSON files as one report
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "only")]
    merge: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn merge(files: &[PathBuf]) -> Result<Report> {
    let mut report = Report::default();
    let mut add = |file: &Path| report.merge(Report::from_json(&input::text(&input::read(file)?))?);
    for file in files {
        add(file).with_context(|| {
            let file = file.display();
            format!("cannot merge {file} as the output of `nestedsgx bench --json`")
        })?;
    }
    Ok(report)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let report = if args.merge.is_empty() {
        let groups: Vec<_> = args.only.iter().map(String::as_str).collect();
        nestedsgx_bench::measure(&Installation::locate()?, &groups, |what| {
            log::note(&format!("measuring {what}"));
        })?
    } else {
        merge(&args.merge)?
    };
    if args.json {
        writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(stdout(), "{report}")?;
    }
    Ok(ExitCode::SUCCESS)
}
