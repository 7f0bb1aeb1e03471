//! The time of a boot by the number of vCPUs, beside the same guest on bare QEMU.

use crate::{SIMULATED, settings};
use anyhow::Result;
use nestedsgx_bench::{Report, Row, median};
use nestedsgx_rig::{Launch, Machine};
use std::time::Instant;

fn seconds(launch: &Launch) -> f64 {
    let began = Instant::now();
    launch.run(["true"]).ok();
    began.elapsed().as_secs_f64()
}

pub fn measure() -> Result<Report> {
    let runs = settings::number("BOOT_RUNS", 5)?;
    let mut report = Report::default();
    for cpus in ["1", "2", "4"] {
        let ours = Machine::launch().option("--cpus", cpus);
        // This takes the snapshot.
        seconds(&ours);
        let bare = ours.clone().args(["--no-firmware"]);
        let times = (0..runs).map(|_| (seconds(&ours), seconds(&bare)));
        let (ours, bare) = times.unzip();
        let (ours, bare) = (median(ours), median(bare));
        let how = format!("`nestedsgx run --cpus {cpus} -- true`; median of {runs} runs in turns");
        let name = |quantity| format!("boot.{quantity}.cpus_{cpus}");
        let to_bare = format!("ratio: {how}, to the {bare:.2} s that it takes with --no-firmware");
        report.results.extend([
            Row::new(name("time"), ours, "s", format!("{SIMULATED}: {how}")),
            Row::new(name("ratio_to_bare_qemu"), ours / bare, "ratio", to_bare),
        ]);
    }
    Ok(report)
}
