//! What it takes to create an enclave of 100 MiB and one of 1 GiB, by a case of `tests/sgx/scale.c`.

use crate::SIMULATED;
use anyhow::{Result, bail, ensure};
use nestedsgx_bench::{Report, Row};
use nestedsgx_rig::{Machine, built};

const CASE: &str = "monitor_memory_grows_linearly_to_1_gib";

pub fn measure() -> Result<Report> {
    let launch = Machine::launch().args(["--memory=1800M", "--epc=1100M"]);
    let printed = launch.run([built("tests/sgx/scale.app"), CASE.into()]).ok();
    let mut report = Report::default();
    for line in printed.lines().filter(|line| line.contains("for each MiB")) {
        let numbers: Vec<f64> = line.split_whitespace().flat_map(str::parse).collect();
        let [mib, ms, round_trips, bytes] = numbers[..] else {
            bail!("wanted four numbers in {line:?}");
        };
        let row = |quantity, value, unit, kind| {
            let how = format!("{kind}: creating an enclave of {mib} MiB, for each MiB");
            Row::new(format!("creation.{quantity}.{mib}mib"), value, unit, how)
        };
        report.results.extend([
            row("time", ms, "ms a MiB", SIMULATED),
            row("round_trips", round_trips, "round trips a MiB", "count"),
            row("monitor_memory", bytes, "bytes a MiB", "count"),
        ]);
    }
    ensure!(!report.results.is_empty(), "{CASE} printed no figure");
    Ok(report)
}
