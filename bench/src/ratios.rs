//! Figures that compare two subjects in one VM: inside an enclave with outside, 2 vCPUs with 1.

use crate::report::{Goal, Parts, Row};
use crate::samples::{Sample, Samples, Series};
use crate::{Clock, Meter};

/// With the overhead in time that the paper gives for its own of that kind.
const WORKLOADS: [(&str, &str); 5] = [
    ("nbench", "1.3% in time"),
    ("memory", "1.3% in bandwidth"),
    ("tls_cryptography", "0.78% in time"),
    ("hash_join", "negligible"),
    ("sqlite", "0.77% in time"),
];
const MOST_OVERHEAD: Goal = Goal::AtMost(1.0);
const LEAST_SPEED_UP: Goal = Goal::AtLeast(1.8);

fn pairs<'a>(samples: &'a Samples, a: &str, b: &str) -> Vec<(Series<'a>, Series<'a>)> {
    samples.of(a).into_iter().zip(samples.of(b)).collect()
}

fn instructions(Sample { counts, .. }: &Sample) -> u64 {
    counts.firmware + counts.enclave + counts.guest
}

fn in_instructions(name: String, inside: &Series, outside: &Series) -> Row {
    let plain = outside.mean(instructions);
    let overhead = 100.0 * (inside.mean(instructions) / plain - 1.0);
    let firmware = 100.0 * inside.mean(|sample| sample.counts.firmware) / plain;
    let method = format!(
        "count: instructions at all levels, with {:.0} preemptions, beyond the {:.0} million that \
         the same code takes outside; mean of {} runs",
        inside.mean(|sample| sample.counts.preemptions),
        plain / 1e6,
        inside.samples.len()
    );
    let parts = [
        ("firmware".into(), firmware),
        ("guest".into(), overhead - firmware),
    ];
    Row::new(name, overhead, "%", method)
        .goal(Some(MOST_OVERHEAD))
        .parts(Parts::from(parts))
}

fn in_time(name: String, inside: &Series, outside: &Series, clock: Clock) -> Row {
    let time = |series: &Series| series.median(|sample| sample.cycles);
    let method = format!(
        "ratio in one VM: time beyond what the same code takes outside; medians of {} runs",
        inside.samples.len()
    );
    let unit = match clock {
        Clock::Hardware => "%",
        Clock::Simulator => "% of simulated time",
    };
    Row::new(
        name,
        100.0 * (time(inside) / time(outside) - 1.0),
        unit,
        method,
    )
}

/// What one preemption costs, from the runs of a workload that leaves for no other reason.
fn preemption(inside: &Series, outside: &Series) -> [Row; 4] {
    let preemptions = inside.mean(|sample| sample.counts.preemptions);
    let row = |quantity: &str, in_a_run: f64, unit: &str| {
        let name = format!("preemption.{quantity}{}", inside.suffix);
        let method = format!(
            "count: for each of the {preemptions:.0} round trips that preempt the memory workload, \
             at one instruction a nanosecond"
        );
        Row::new(name, in_a_run / preemptions, unit, method)
    };
    let firmware = inside.mean(|sample| sample.counts.firmware);
    let added = inside.mean(instructions) - outside.mean(instructions);
    [
        row(
            "interval",
            inside.mean(|sample| sample.counts.enclave),
            "instructions",
        ),
        row(
            "timer_exits",
            inside.mean(|sample| sample.counts.timer_exits()),
            "exits",
        ),
        row("vmpl0_instructions", firmware, "instructions"),
        row("guest_instructions", added - firmware, "instructions"),
    ]
}

pub fn rows(samples: &Samples, meter: Meter) -> Vec<Row> {
    let mut rows = Vec::new();
    let sides = |name| {
        pairs(
            samples,
            &format!("{name}.inside"),
            &format!("{name}.outside"),
        )
    };
    for (workload, paper) in WORKLOADS {
        for (inside, outside) in sides(workload) {
            let name = format!("{workload}.overhead{}", inside.suffix);
            let row = match meter {
                Meter::Time(clock) => in_time(name, &inside, &outside, clock),
                _ => in_instructions(name, &inside, &outside),
            };
            rows.push(row.paper(Some(paper)));
        }
    }
    if matches!(meter, Meter::InstructionsByLevel) {
        rows.extend(
            sides("memory")
                .iter()
                .flat_map(|(inside, outside)| preemption(inside, outside)),
        );
    }
    for (one, two) in pairs(samples, "one_thread", "two_threads") {
        let time = |series: &Series| series.median(|sample| sample.nanoseconds);
        let method = format!(
            "ratio in one VM: empty ECALLs a second into one enclave from 2 vCPUs, to those from \
             1; medians of {} samples of {} calls a thread",
            one.samples.len(),
            one.operations()
        );
        let name = format!("two_vcpus.speed_up{}", one.suffix);
        rows.push(
            Row::new(name, time(&one) / time(&two), "ratio", method).goal(Some(LEAST_SPEED_UP)),
        );
    }
    rows
}
