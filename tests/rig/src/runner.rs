//! Running suites side by side, under the command line and the report of `cargo test`.

use crate::suite::{Cases, Outcome, Verdict};
use crate::{note, transcript};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Condvar, Mutex};

/// A suite with the cases that were chosen, and where the outcome of each goes.
struct Job {
    suite: Box<dyn Cases>,
    chosen: HashMap<usize, Sender<Outcome>>,
}

/// The jobs that have not begun, and how many machines the others run.
struct Queue {
    jobs: Vec<Job>,
    machines: usize,
}

/// Runs jobs until none is left. A machine often waits, so one more may run than there are lanes.
fn lane(queue: &Mutex<Queue>, changed: &Condvar, lanes: usize) {
    let mut state = queue.lock().unwrap();
    while !state.jobs.is_empty() {
        let running = state.machines;
        let fits = |job: &Job| running == 0 || running + job.suite.machines() <= lanes + 1;
        let Some(position) = state.jobs.iter().position(fits) else {
            state = changed.wait(state).unwrap();
            continue;
        };
        let job = state.jobs.remove(position);
        state.machines += job.suite.machines();
        drop(state);

        let mut indices: Vec<usize> = job.chosen.keys().copied().collect();
        indices.sort_unstable();
        let mut report = |index: usize, outcome: Outcome| drop(job.chosen[&index].send(outcome));
        job.suite.run(&indices, &mut report);

        state = queue.lock().unwrap();
        state.machines -= job.suite.machines();
        changed.notify_all();
    }
}

fn complete(outcome: &Receiver<Outcome>, show_output: bool) -> Result<Completion, Failed> {
    let outcome = outcome.recv().map_err(|_| "its suite ended early")?;
    match outcome.verdict {
        Verdict::Failed => Err(outcome.transcript.into()),
        Verdict::Skipped(reason) => Ok(Completion::ignored_with(reason)),
        Verdict::Passed => {
            if show_output {
                print!("\n{}", outcome.transcript);
            }
            print!("({:.1} s) ", outcome.elapsed.as_secs_f32());
            Ok(Completion::Completed)
        }
    }
}

/// Puts a case's panic into its transcript, after the commands that led to it.
fn record_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match transcript::is_kept() {
        true => note(panic.to_string()),
        false => print(panic),
    }));
}

/// The `main` of a test program. Suites start in this order, so the longest should come first.
///
/// It takes the options of `cargo test`. Slow cases count as ignored, and a filter that matches no
/// case is a failure.
pub fn main(suites: Vec<Box<dyn Cases>>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // The lanes run the cases. libtest-mimic's one thread only waits for each outcome in turn.
    let lanes = arguments.test_threads.replace(1).unwrap_or(cores).max(1);
    let show_output = arguments.show_output || arguments.nocapture;

    let (mut trials, mut jobs) = (Vec::new(), Vec::new());
    for suite in suites {
        let mut chosen = HashMap::new();
        for (index, title) in suite.titles().into_iter().enumerate() {
            let (sender, outcome) = channel();
            let trial = Trial::ignorable_test(title.name, move || complete(&outcome, show_output));
            let trial = trial.with_ignored_flag(title.slow);
            if !arguments.is_filtered_out(&trial) && !arguments.is_ignored(&trial) {
                chosen.insert(index, sender);
            }
            trials.push(trial);
        }
        if !chosen.is_empty() {
            jobs.push(Job { suite, chosen });
        }
    }
    if arguments.list {
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    if jobs.is_empty() {
        eprintln!("no case matches: --list names them, and slow ones need --include-ignored");
        return ExitCode::FAILURE;
    }

    crate::clean_up_on_interrupt();
    record_panics();
    let (queue, changed) = (Mutex::new(Queue { jobs, machines: 0 }), Condvar::new());
    std::thread::scope(|scope| {
        for _ in 0..lanes {
            scope.spawn(|| lane(&queue, &changed, lanes));
        }
        libtest_mimic::run(&arguments, trials).exit_code()
    })
}
