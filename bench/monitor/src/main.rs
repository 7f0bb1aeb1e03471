//! The native rows of docs/reference/performance.md, as JSON. Each time is the best of many short
//! runs, and the monitor and its yardstick take turns.

#[cfg(test)]
mod copy_tests;
mod direct;
mod leaves;
mod memory;
mod pages;
mod threads;
mod yardsticks;

use nestedsgx_monitor_rig as rig;
use serde_json::{Value, json};
use std::time::Instant;

#[derive(Clone, Copy)]
enum Goal {
    None,
    AtLeast(f64),
    AtMost(f64),
}

fn row(name: &str, value: f64, unit: &str, method: &str, goal: Goal) -> Value {
    let (goal, met) = match goal {
        Goal::None => (None, None),
        Goal::AtLeast(least) => (Some(format!("at least {least}")), Some(value >= least)),
        Goal::AtMost(most) => (Some(format!("at most {most}")), Some(value <= most)),
    };
    let (value, method) = ((value * 1e3).round() / 1e3, format!("native: {method}"));
    json!({"name": name, "value": value, "unit": unit, "method": method, "goal": goal, "met": met})
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn best(samples: Vec<f64>) -> f64 {
    samples.into_iter().fold(f64::INFINITY, f64::min)
}

fn main() {
    let mut results = leaves::rows();
    for (suffix, batches) in [("", 8), (".x10", 80)] {
        results.extend(pages::rows(suffix, batches));
    }
    println!("{:#}", json!({"version": 1, "results": results}));
}
