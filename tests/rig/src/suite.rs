//! Cases, grouped by the machines that they share.

use crate::{Machine, Output, Run, Status, TIMEOUT, root, transcript};
use std::any::Any;
use std::borrow::Borrow;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// The status with which a C case skips itself, after printing why.
const SKIP_STATUS: i32 = 77;

struct Skip(String);

/// Ends the running case as skipped, for this reason.
pub fn skip(reason: &str) -> ! {
    resume_unwind(Box::new(Skip(reason.into())))
}

/// Lists functions as cases with their own names, for [`Suite::cases`].
#[macro_export]
macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        [$((stringify!($case), $case as fn(&mut _))),+]
    };
}

type Body<T> = Box<dyn Fn(&mut T) + Send>;

/// Cases that share one fixture, such as a [`Machine`] or a [`Pair`](crate::Pair).
///
/// The fixture is made for the first case that runs, and again after a case fails. So each case
/// must work first or after any other, and a case that passes must leave the fixture usable.
pub struct Suite<T> {
    name: String,
    machines: usize,
    slow: bool,
    fixture: Box<dyn Fn() -> T + Send>,
    cases: Vec<(Title, Body<T>)>,
}

/// A case's full name, and whether only `make test-all` runs it.
#[derive(Clone)]
pub struct Title {
    pub name: String,
    pub slow: bool,
}

/// How a case ended.
pub enum Verdict {
    Passed,
    Skipped(String),
    Failed,
}

/// A case's verdict, with its time and transcript.
pub struct Outcome {
    pub verdict: Verdict,
    pub elapsed: Duration,
    pub transcript: String,
}

impl<T: 'static> Suite<T> {
    /// A suite with no case yet. With `|| ()` as the fixture, its cases boot what they need.
    pub fn new(name: &str, fixture: impl Fn() -> T + Send + 'static) -> Self {
        Self {
            name: name.into(),
            machines: 1,
            slow: false,
            fixture: Box::new(fixture),
            cases: Vec::new(),
        }
    }

    /// Says how many machines it runs at once, if that is not one.
    pub fn machines(mut self, count: usize) -> Self {
        self.machines = count;
        self
    }

    /// Leaves the cases that are added from here on to `make test-all`.
    pub fn slow(mut self) -> Self {
        self.slow = true;
        self
    }

    pub fn case(mut self, name: &str, body: impl Fn(&mut T) + Send + 'static) -> Self {
        let (name, slow) = (format!("{}::{name}", self.name), self.slow);
        self.cases.push((Title { name, slow }, Box::new(body)));
        self
    }

    /// Adds the functions that [`cases!`] lists.
    pub fn cases<const N: usize, F>(self, cases: [(&str, F); N]) -> Self
    where
        F: Fn(&mut T) + Send + 'static,
    {
        let cases = cases.into_iter();
        cases.fold(self, |suite, (name, body)| suite.case(name, body))
    }

    /// Adds each case of a C program under `build/` (see `tests/cases/case.h`). `run` gets the
    /// fixture, the program, the case's name and its time-out.
    pub fn program_cases(
        mut self,
        program: &str,
        run: impl Fn(&mut T, &Path, &str, Duration) -> Output + Clone + Send + 'static,
    ) -> Self {
        let program = root().join("build").join(program);
        let stem = program.file_stem().unwrap_or_default().to_string_lossy();
        let Some(listed) = list(&program) else {
            let shown = program.display().to_string();
            let missing =
                move |_: &mut T| panic!("{shown} lists no case: run `make test-programs`");
            return self.case(&stem, missing);
        };
        for (name, timeout) in listed {
            let (run, program): (_, PathBuf) = (run.clone(), program.clone());
            self = self.case(&format!("{stem}::{name}"), move |fixture| {
                let output = run(fixture, &program, &name, timeout);
                if output.status == Status::Exited(SKIP_STATUS) {
                    let said = [output.stdout, output.stderr].concat();
                    skip(said.lines().last().unwrap_or("no reason given"));
                }
                output.ok();
            });
        }
        self
    }

    /// Adds the cases of a C program that needs no guest.
    pub fn on_host(self, program: &str) -> Self {
        self.program_cases(program, |_, program, name, timeout| {
            let mut command = Command::new(program);
            command.arg(name).current_dir(root());
            command.start().wait_for(timeout)
        })
    }

    /// Drops the cases so far whose own name, the part after the last `::`, is not `wanted`.
    pub fn retain(mut self, wanted: impl Fn(&str) -> bool) -> Self {
        let is_wanted = |title: &Title| title.name.rsplit("::").next().is_some_and(&wanted);
        self.cases.retain(|(title, _)| is_wanted(title));
        self
    }

    /// Finishes the suite, for [`main`](crate::main).
    pub fn boxed(self) -> Box<dyn Cases> {
        Box::new(self)
    }
}

impl<T: Borrow<Machine> + 'static> Suite<T> {
    /// Adds the cases of a C program, to run in the suite's machine.
    pub fn in_guest(self, program: &str) -> Self {
        self.program_cases(program, |fixture, program, name, timeout| {
            let machine: &Machine = (*fixture).borrow();
            let case = machine.start([program.as_os_str(), name.as_ref()]);
            case.wait_for(timeout)
        })
    }
}

impl Machine {
    /// Runs every case of these C programs, as part of the running case. It is for programs that
    /// the host cannot start, each given as a line of shell. One skipped case skips the whole.
    #[track_caller]
    pub fn run_cases(&self, programs: impl IntoIterator<Item = String>) {
        let mut skipped = Vec::new();
        for program in programs {
            let listed = parse_list(&self.sh(&format!("{program} --list")).ok());
            for (name, timeout) in listed.expect("it lists no case") {
                let output = self.spawn(&format!("{program} {name}")).wait_for(timeout);
                if output.status == Status::Exited(SKIP_STATUS) {
                    skipped.push(name);
                } else {
                    output.ok();
                }
            }
        }
        if !skipped.is_empty() {
            skip(&format!("all passed but {}", skipped.join(", ")));
        }
    }
}

fn list(program: &Path) -> Option<Vec<(String, Duration)>> {
    let output = Command::new(program).arg("--list").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    parse_list(&text).filter(|_| output.status.success())
}

/// Reads the lines `NAME` or `NAME SECONDS` that `PROGRAM --list` prints.
fn parse_list(text: &str) -> Option<Vec<(String, Duration)>> {
    let case = |line: &str| match line.split_once(' ') {
        Some((name, seconds)) => Some((name.into(), Duration::from_secs(seconds.parse().ok()?))),
        None => Some((line.into(), TIMEOUT)),
    };
    let cases: Vec<_> = text.lines().map(case).collect::<Option<_>>()?;
    (!cases.is_empty()).then_some(cases)
}

/// A [`Suite`] of any fixture, as the runner sees it.
pub trait Cases: Send {
    fn titles(&self) -> Vec<Title>;

    /// How many machines it runs at once.
    fn machines(&self) -> usize;

    /// Runs the cases with these indices, in order, and reports each.
    fn run(&self, indices: &[usize], report: &mut dyn FnMut(usize, Outcome));
}

impl<T> Cases for Suite<T> {
    fn titles(&self) -> Vec<Title> {
        self.cases.iter().map(|(title, _)| title.clone()).collect()
    }

    fn machines(&self) -> usize {
        self.machines
    }

    fn run(&self, indices: &[usize], report: &mut dyn FnMut(usize, Outcome)) {
        let mut fixture = None;
        for &index in indices {
            let start = Instant::now();
            let (verdict, transcript) = transcript::record(|| {
                let case = || (self.cases[index].1)(fixture.get_or_insert_with(&self.fixture));
                let verdict = verdict(catch_unwind(AssertUnwindSafe(case)));
                if matches!(verdict, Verdict::Failed) {
                    let _ = catch_unwind(AssertUnwindSafe(|| fixture = None));
                }
                verdict
            });
            let elapsed = start.elapsed();
            let outcome = Outcome {
                verdict,
                elapsed,
                transcript,
            };
            report(index, outcome);
        }
    }
}

fn verdict(result: Result<(), Box<dyn Any + Send>>) -> Verdict {
    match result.map_err(|payload| payload.downcast::<Skip>()) {
        Ok(()) => Verdict::Passed,
        Err(Ok(skip)) => Verdict::Skipped(skip.0),
        Err(Err(_)) => Verdict::Failed,
    }
}
