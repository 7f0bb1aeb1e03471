//! Running cases in a guest. This program starts a copy of itself there, which sends back a line
//! of JSON for each case.

use crate::case::{Case, Outcome, Verdict};
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

const READY: &str = "ready";
const BOOT_SECONDS: u64 = 300;
/// How long past a case's own time-out a silent guest is taken to be alive.
const GRACE_SECONDS: u64 = 30;

/// The half that runs in the guest.
pub fn serve(cases: &str) -> Result<()> {
    println!("{READY}");
    for case in serde_json::from_str::<Vec<Case>>(cases)? {
        println!("{}", serde_json::to_string(&case.run()?)?);
    }
    Ok(())
}

/// Boots one guest. A case that ends or hangs it fails, and the rest get a new guest.
pub fn run(
    nestedsgx: &Path,
    options: &[String],
    mut cases: &[Case],
    report: &mut impl FnMut(&Case, Outcome),
) -> Result<()> {
    while !cases.is_empty() {
        let limit: u64 = cases.iter().map(|case| case.seconds).sum();
        let mut vm = Command::new(nestedsgx)
            .args(["run", "--timeout", &(BOOT_SECONDS + limit).to_string()])
            .args(options)
            .args((!options.iter().any(|it| it.starts_with("--state"))).then_some("--new-chip"))
            .arg("--")
            .arg(std::env::current_exe()?)
            .args(["--serve", &serde_json::to_string(cases)?])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", nestedsgx.display()))?;
        let stdout = BufReader::new(vm.stdout.take().context("no pipe")?);
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = stdout.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let next = |seconds: u64| match lines.recv_timeout(Duration::from_secs(seconds)) {
            Ok(line) => Ok(line),
            Err(RecvTimeoutError::Timeout) => Err("the guest hung"),
            Err(RecvTimeoutError::Disconnected) => Err("the guest ended"),
        };

        let booted = next(BOOT_SECONDS).is_ok_and(|line| line == READY);
        let mut alive = booted;
        while let [case, rest @ ..] = cases {
            let start = Instant::now();
            let line = match (booted, alive) {
                (false, _) => Err("the guest did not boot"),
                (true, true) => next(case.seconds + GRACE_SECONDS),
                (true, false) => break,
            };
            alive = line.is_ok();
            let outcome = match line {
                Ok(line) => serde_json::from_str(&line)?,
                Err(cause) => Outcome {
                    verdict: Verdict::Failed(cause.into()),
                    elapsed: start.elapsed(),
                    output: String::new(),
                },
            };
            report(case, outcome);
            cases = rest;
        }
        if !alive {
            kill_process(Pid::from_child(&vm), Signal::TERM)?;
        }
        let status = vm.wait()?;
        anyhow::ensure!(
            !alive || status.success(),
            "the guest failed after its last case: {status}"
        );
    }
    Ok(())
}
