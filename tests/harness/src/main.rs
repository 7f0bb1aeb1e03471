//! Runs the cases of test programs, all in one guest.

mod case;
mod guest;

use anyhow::{Context, Result};
use case::{Case, Outcome, Verdict};
use clap::Parser;
use std::{path::PathBuf, process::ExitCode};

/// Run test cases in one guest, each with its own result and time-out.
///
/// `PROGRAM --list` runs on the host and prints a line for each case: NAME, or NAME SECONDS.
/// `PROGRAM NAME` runs one case in the guest. It exits with 0 to pass, and with 77 to skip after
/// printing why.
#[derive(Parser)]
struct Args {
    #[arg(required_unless_present = "serve")]
    programs: Vec<PathBuf>,
    /// Options for `nestedsgx run`
    #[arg(last = true)]
    options: Vec<String>,
    /// Run only the cases whose `program::name` contains one of these
    #[arg(long, env = "CASES", value_delimiter = ',')]
    only: Vec<String>,
    /// Show the output of cases that pass too
    #[arg(long, env = "SHOW_OUTPUT", value_parser = clap::builder::FalseyValueParser::new())]
    show_output: bool,
    /// Boot nothing: the cases run here, or boot guests of their own
    #[arg(long)]
    on_host: bool,
    #[arg(long, env = "NESTEDSGX", default_value = "nestedsgx")]
    nestedsgx: PathBuf,
    #[arg(long, hide = true)]
    serve: Option<String>,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Tally {
    fn report(&mut self, case: &Case, outcome: Outcome, show_output: bool) {
        let (title, seconds) = (case.title(), outcome.elapsed.as_secs_f32());
        match &outcome.verdict {
            Verdict::Passed => {
                self.passed += 1;
                println!("ok      {title} ({seconds:.1} s)");
            }
            Verdict::Failed(cause) => {
                self.failed += 1;
                println!("FAILED  {title} ({seconds:.1} s): {cause}");
            }
            Verdict::Skipped => {
                self.skipped += 1;
                let reason = outcome.output.lines().last().unwrap_or("no reason given");
                return println!("SKIP: {title}: {reason}");
            }
        }
        if show_output || outcome.verdict != Verdict::Passed {
            for line in outcome.output.lines() {
                println!("        | {line}");
            }
        }
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(cases) = &args.serve {
        guest::serve(cases)?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut cases = Vec::new();
    for program in &args.programs {
        cases.extend(Case::list(program)?);
    }
    if !args.only.is_empty() {
        cases.retain(|case| args.only.iter().any(|part| case.title().contains(part)));
    }

    let mut tally = Tally::default();
    let mut report = |case: &Case, outcome: Outcome| tally.report(case, outcome, args.show_output);
    if args.on_host {
        for case in &cases {
            report(case, case.run().with_context(|| case.title())?);
        }
    } else {
        guest::run(&args.nestedsgx, &args.options, &cases, &mut report)?;
    }
    let Tally {
        passed,
        failed,
        skipped,
    } = tally;
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(ExitCode::from(u8::from(failed != 0)))
}
