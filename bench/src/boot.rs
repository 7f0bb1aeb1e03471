//! `nestedsgx run -- true`, beside the same guest on bare QEMU.

use std::time::Instant;

use anyhow::{Context, Result};
use nestedsgx_vm::Installation;
use serde_json::Value;

use crate::launch;
use crate::report::{Goal, LARGE, Report, Row};
use crate::samples::median;

const MOST_SECONDS: Goal = Goal::AtMost(5.0);
const MOST_RATIO: Goal = Goal::AtMost(1.0);
const LARGE_GIB: u64 = 10;
/// What the host keeps for itself.
const SPARE_GIB: u64 = 2;

fn seconds(installation: &Installation, options: &[&str]) -> Result<f64> {
    let start = Instant::now();
    launch::output(launch::simulator(installation, options).arg("true"))?;
    Ok(start.elapsed().as_secs_f64())
}

fn rows(installation: &Installation, gib: u64, runs: usize, suffix: &str) -> Result<[Row; 3]> {
    let stats = tempfile::NamedTempFile::new()?;
    let path = std::path::absolute(stats.path())?;
    let (memory, stats_option) = (
        format!("--memory={gib}G"),
        format!("--stats={}", path.display()),
    );
    // This takes the snapshot.
    seconds(installation, &[&memory])?;
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        ours.push(seconds(installation, &[&memory, &stats_option])?);
        bare.push(seconds(installation, &[&memory, "--no-firmware"])?);
    }
    let (ours, bare) = (median(ours), median(bare));
    let stats: Value = serde_json::from_reader(stats)?;
    let switches = stats["vmpl_switches"]
        .as_f64()
        .context("--stats gave no count")?;

    let what = format!("`nestedsgx run -- true` with {gib} GiB");
    let row = |quantity, value, unit, method| {
        Row::new(format!("boot.{quantity}{suffix}"), value, unit, method)
    };
    let usual = suffix.is_empty();
    Ok([
        row("time", ours, "s", format!("simulator's time: {what}; median of {runs} runs"))
            .goal(usual.then_some(MOST_SECONDS)),
        row(
            "ratio_to_bare_qemu",
            ours / bare,
            "ratio",
            format!("ratio: {what}, to the {bare:.2} s that it takes with --no-firmware; medians of {runs} runs in turns"),
        )
        .goal(Some(MOST_RATIO)),
        row("round_trips", (switches / 2.0).floor(), "round trips", format!("count: {what}")),
    ])
}

fn available_gib() -> Result<u64> {
    let kib = launch::proc_field("/proc/meminfo", "MemAvailable")?;
    Ok(kib.trim_end_matches(" kB").parse::<u64>()? >> 20)
}

pub fn measure(installation: &Installation) -> Result<Report> {
    let mut report = Report::default();
    report.results.extend(rows(installation, 1, 3, "")?);
    if available_gib()? >= LARGE_GIB + SPARE_GIB {
        report
            .results
            .extend(rows(installation, LARGE_GIB, 1, LARGE)?);
    } else {
        let why = format!("it needs {} GiB of free memory", LARGE_GIB + SPARE_GIB);
        report.omit("a boot with ten times the memory", &why);
    }
    Ok(report)
}
