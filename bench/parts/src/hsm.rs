//! Migrations that run at once between one pair of machines, and then with a slow token.
//!
//! `COUNTS` says how many run at once, and `DELAYS` how many milliseconds each call of the token
//! is made to take.

use crate::{SIMULATED, TIMEOUT, settings};
use anyhow::{Context, Result, ensure};
use nestedsgx_bench::{Report, Row};
use nestedsgx_rig::{Counter, Credentials, KeyService, Machine, Pair, built};
use std::time::Instant;

/// A counting enclave, with the index of its side and its last count.
struct Placed {
    counter: Counter,
    side: usize,
    count: i64,
}

/// The milliseconds until the last migration ended, and of the longest wait for a key's share.
struct Times {
    total: f64,
    share: f64,
}

struct Bench {
    service: KeyService,
    pair: Pair,
    counters: Vec<Placed>,
    migrations: usize,
}

/// Reads the line `granted key KEY in N ms` of a migration's progress.
fn wait_for_share(progress: &str) -> Option<f64> {
    let (_, rest) = progress.split_once("granted key ")?;
    rest.split(' ').nth(2)?.parse().ok()
}

impl Bench {
    fn start() -> Self {
        let credentials = Credentials::default();
        let service = KeyService::set_up(&credentials);
        let launch = Machine::launch().args(["--memory=640M", "--epc=32M"]);
        let launch = service.connect(launch.lifetime(TIMEOUT));
        let pair = Pair::boot_with(credentials, [launch.clone(), launch]);
        service.enrol("a", &pair.sides[0]);
        service.enrol("b", &pair.sides[1]);
        Self {
            service,
            pair,
            counters: Vec::new(),
            migrations: 0,
        }
    }

    /// The side that has most counters, after starting any that it lacks for this number.
    fn fill_a_side(&mut self, number: usize) -> usize {
        let on = |side| self.counters.iter().filter(|it| it.side == side).count();
        let side = usize::from(on(1) > on(0));
        for _ in on(side)..number {
            let machine = &self.pair.sides[side];
            let pid = 10000 + 100 * self.counters.len() as u32;
            let counter = Counter::start(machine, pid, "counter");
            // Later processes must not take a counter's PID, on either machine.
            machine.sh("echo 20000 >/proc/sys/kernel/ns_last_pid").ok();
            let count = 0;
            self.counters.push(Placed {
                counter,
                side,
                count,
            });
        }
        side
    }

    /// Moves this many counters at once. Each must count on from where it was.
    fn migrate(&mut self, number: u64) -> Result<Times> {
        let side = self.fill_a_side(number as usize);
        let (from, to) = (&self.pair.sides[side], &self.pair.sides[1 - side]);
        let here = self.counters.iter_mut().filter(|it| it.side == side);
        let chosen: Vec<_> = here.take(number as usize).collect();
        let options = format!(
            "--to {} --key-service {} --close-tcp --streams 1",
            to.agent_address(),
            self.service.address()
        );
        let began = Instant::now();
        let command = |pid| format!("exec nestedsgx migrate {pid} {options}");
        let started = chosen.iter().map(|it| from.spawn(&command(it.counter.pid)));
        let mut share = 0.0;
        for migration in started.collect::<Vec<_>>() {
            let output = migration.wait_for(TIMEOUT);
            output.ok();
            let waited = wait_for_share(&output.stderr);
            share = f64::max(share, waited.context("a migration asked for no share")?);
        }
        let total = began.elapsed().as_millis() as f64;
        for placed in chosen {
            (placed.side, placed.count) = (1 - side, placed.count + 1);
            let count = placed.counter.tell(to, "next");
            ensure!(count == placed.count, "a counter lost its count");
            self.migrations += 1;
        }
        Ok(Times { total, share })
    }
}

/// The rows for one step, whose total time is compared with `base`.
fn rows(step: &str, times: &Times, base: f64, how: String) -> [Row; 3] {
    let time = |name, value, what| Row::new(name, value, "ms", format!("{SIMULATED}: {what}"));
    let ratio = format!("ratio in one VM: {how}");
    [
        time(
            format!("hsm.all_done_{step}"),
            times.total,
            "until the last migration ends",
        ),
        time(
            format!("hsm.share_wait_{step}"),
            times.share,
            "the longest wait for a key's share",
        ),
        Row::new(
            format!("hsm.time_{step}"),
            times.total / base,
            "ratio",
            ratio,
        ),
    ]
}

pub fn measure() -> Result<Report> {
    let counts = settings::numbers("COUNTS", "1 2 3 4 5 6 7 8 9 10")?;
    let delays = settings::numbers("DELAYS", "5 50")?;
    let &most = counts.last().context("COUNTS needs a number")?;
    let mut bench = Bench::start();
    // There and back once, so that nothing that is timed happens for the first time.
    bench.migrate(1)?;
    bench.migrate(1)?;

    let (mut report, mut totals) = (Report::default(), Vec::new());
    for &number in &counts {
        let times = bench.migrate(number)?;
        totals.push(times.total);
        let how = format!("until {number} migrations at once end, to {}", counts[0]);
        let rows = rows(&format!("of_{number}"), &times, totals[0], how);
        report.results.extend(rows);
    }
    let quick = totals[totals.len() - 1];
    for delay in delays {
        let slow = [("TOKEN_DELAY_US", &*(delay * 1000).to_string())];
        let module = built("keyd/unsteady_token.so");
        bench.service.start_with(&module, &slow);
        let how = format!("{most} at once with that delay in each call of the token, to none");
        let rows = rows(
            &format!("with_{delay}ms"),
            &bench.migrate(most)?,
            quick,
            how,
        );
        report.results.extend(rows);
    }
    let log = bench.service.audit("audit.log").ok();
    let grants = log.lines().filter(|it| it.contains("granted")).count();
    let made = bench.migrations;
    ensure!(grants == made, "the log has {grants} of {made} migrations");
    Ok(report)
}
