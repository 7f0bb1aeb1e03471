//! The time of calls that are listed as HotCalls, beside ordinary ones: on our kit, and on Intel's
//! SDK where `SGX_SDK` names it. `bench/hotcalls/calls.c` takes the samples.

use crate::{SIMULATED, settings};
use anyhow::{Context, Result};
use nestedsgx_bench::{Report, Row, median};
use nestedsgx_rig::{Machine, built, quote};
use serde::Deserialize;
use std::collections::BTreeMap;

/// How often two programs that are compared take turns.
const TURNS: usize = 5;

/// The best times for a kind of call, in microseconds.
#[derive(Deserialize)]
struct Times {
    ordinary: f64,
    listed: f64,
}

/// Runs a program on an enclave, both under `build/`, and gives its times by the kind of call.
fn time(machine: &Machine, [program, enclave]: [&str; 2]) -> BTreeMap<String, Times> {
    let [program, enclave] = [program, enclave].map(|it| quote(built(it)));
    let line = format!("HOTCALLS_ENCLAVE={enclave} exec {program}");
    machine.sh(&line).json()
}

fn rows(subject: &str, call: &str, cpus: u32, times: &Times, how: &str) -> [Row; 3] {
    let row = |quantity, value, unit, kind| {
        let name = format!("{subject}.{call}.{quantity}.cpus_{cpus}");
        Row::new(name, value, unit, format!("{kind}: {how}"))
    };
    let speedup = times.ordinary / times.listed;
    [
        row("ordinary", times.ordinary, "µs", SIMULATED),
        row("listed", times.listed, "µs", SIMULATED),
        row("speedup", speedup, "ratio", "ratio in one VM"),
    ]
}

/// Compares the calls of one program.
fn within(subject: &str, machine: &Machine, cpus: u32, files: [&str; 2]) -> Vec<Row> {
    let how = "the best of 200 short samples, in turns within one process";
    let times = time(machine, files).into_iter();
    let rows = times.flat_map(|(call, times)| rows(subject, &call, cpus, &times, how));
    rows.collect()
}

/// Compares the listed calls on one vCPU with the same calls of a program that has no HotCalls.
fn against_plain(machine: &Machine, with: [&str; 2], without: [&str; 2]) -> Vec<Row> {
    let how = format!("with HotCalls and without; medians of {TURNS} turns of 200 samples' best");
    let turns = [(); TURNS].map(|()| [with, without].map(|files| time(machine, files)));
    let compare = |call: &String| {
        let of = |which: usize| median(turns.iter().map(|it| it[which][call].listed).collect());
        let (listed, ordinary) = (of(0), of(1));
        rows("sdk_hotcalls", call, 1, &Times { ordinary, listed }, &how)
    };
    turns[0][0].keys().flat_map(compare).collect()
}

pub fn measure() -> Result<Report> {
    let mut report = Report::default();
    let kit = [
        "bench/hotcalls/calls.app",
        "lib/nestedsgx/bench/hotcalls.enclave",
    ];
    for cpus in [2, 1] {
        let machine = Machine::launch().option("--cpus", cpus.to_string()).boot();
        let rows = within("kit_hotcalls", &machine, cpus, kit);
        report.results.extend(rows);
    }
    if settings::path("SGX_SDK").is_none() {
        report.omit("HotCalls on Intel's SDK", "SGX_SDK is not set");
        return Ok(report);
    }
    let libraries = settings::path("SGX_PSW").context("SGX_SDK needs SGX_PSW too")?;
    let launch = Machine::launch().env("LD_LIBRARY_PATH", libraries);
    let with = ["compat/sdk-bench", "compat/hotcalls.signed.so"];
    let without = ["compat/sdk-bench-plain", "compat/plain.signed.so"];
    let two = launch.clone().option("--cpus", "2");
    let rows = within("sdk_hotcalls", &two.boot(), 2, with);
    report.results.extend(rows);
    let rows = against_plain(&launch.boot(), with, without);
    report.results.extend(rows);
    Ok(report)
}
